"""The commands' options, grouped by the pass that they are for."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autopart.errors import AutopartError, check_counts, suggestion
from autopart.ir.cluster import MAX_DEVICES, Cluster, equal_devices, read_cluster
from autopart.ir.data_sheet_file import read_hardware
from autopart.ir.files import StrPath
from autopart.ir.hardware import Hardware
from autopart.ir.model_source import Lora
from autopart.ir.profile import Origin, Profile
from autopart.solve.plan_options import check_coupled

_MOST_RANK = 4096


@dataclasses.dataclass(frozen=True)
class Workload:
    """The task, sizes and dtype to build a model for, if it is given by name."""

    task: str = ""
    seq_len: int | None = None
    target_len: int | None = None
    microbatch_size: int | None = None
    num_labels: int | None = None
    dtype: str = ""
    weights: StrPath = ""
    trust_remote_code: bool = False
    lora: int | None = None  # the rank
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_counts(self, "seq_len", "target_len", "microbatch_size", "num_labels", "lora")
        given = [self.lora_targets] if isinstance(self.lora_targets, str) else self.lora_targets
        targets = tuple(name.strip() for each in given for name in each.split(",") if name.strip())
        object.__setattr__(self, "lora_targets", targets)
        if not self.lora and (targets or (self.lora_alpha, self.lora_dropout) != (None, None)):
            raise AutopartError("The --lora-... flags need --lora RANK.")
        if (self.lora or 0) > _MOST_RANK:
            raise AutopartError(f"lora must be at most {_MOST_RANK:,}, not {self.lora!r}.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise AutopartError(f"lora_alpha must be above 0, not {self.lora_alpha!r}.")
        if not 0 <= (self.lora_dropout or 0) < 1:
            raise AutopartError(
                f"lora_dropout must be from 0 to below 1, not {self.lora_dropout!r}."
            )

    def as_source(self) -> dict[str, Any]:
        """Return the fields that a `Source` has for it."""
        fields = {key: value for key, value in vars(self).items() if not key.startswith("lora")}
        fields["remote_code"], fields["weights"] = (
            fields.pop("trust_remote_code"),
            os.fspath(self.weights),
        )
        if self.lora:
            alpha, dropout = self.lora_alpha or 2 * self.lora, self.lora_dropout or 0
            fields["lora"] = Lora(self.lora, float(alpha), float(dropout), tuple(self.lora_targets))
        return fields


@dataclasses.dataclass(frozen=True)
class Capturing:
    """Which calls of the model to capture, and under what conditions."""

    loss_fn: Callable[..., Any] | None = None
    batch_axes: Mapping[str, int] | None = None
    other_batches: Sequence[Any] = ()
    inference: bool = False
    autocast: str = ""
    device_type: str = ""  # that the model is captured for. By default, that of the plan.
    coupled: str = ""
    pack: bool = False  # whether to add the call that `train --pack` makes

    def __post_init__(self) -> None:
        check_coupled(self.coupled)
        if self.device_type not in ("", "cpu", "cuda"):
            raise AutopartError(f"device_type must be cpu or cuda, not {self.device_type!r}.")

    def aimed_at(self, gpus: bool) -> "Capturing":
        planned = "cuda" if gpus else "cpu"
        return dataclasses.replace(self, device_type=self.device_type or planned)


@dataclasses.dataclass(frozen=True)
class Measuring:
    """How to profile: on this machine, or from the data sheet of `hardware`."""

    hardware: Hardware = ""
    threads: int | None = None
    cache: bool = True
    compile: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "hardware", read_hardware(self.hardware))
        check_counts(self, "threads")
        if isinstance(self.compile, str):
            raise AutopartError(f"compile must be True or False, not {self.compile!r}.")


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices to plan for: equal ones, or those of a cluster file."""

    hardware: Hardware = ""
    memory: str | int | None = None
    bandwidth: str | float | None = None
    cluster: StrPath | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "hardware", read_hardware(self.hardware))

    def resolve(self, count: int | None, origin: Origin) -> Cluster:
        check_devices(count)
        if self.cluster is None:
            if count is None:
                raise AutopartError("Say how many devices to use, with -n N or a --cluster file.")
            return equal_devices(count, origin, self.hardware, self.memory, self.bandwidth)
        if self.memory is not None or self.bandwidth is not None:
            raise AutopartError(
                "The cluster file sets memory and bandwidth. Leave out --memory and --bandwidth."
            )
        described = read_cluster(self.cluster, origin, self.hardware)
        if (count or 0) > len(described.devices):
            raise AutopartError(
                f"{self.cluster} has {len(described.devices)} devices, fewer than the "
                f"{count} asked for."
            )
        return Cluster(described.devices[:count], described.network)


def device_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the words of a command line that give the same `Devices` as these options."""
    given = {field.name: options.get(field.name) for field in dataclasses.fields(Devices)}
    return [word for name, value in given.items() if value for word in (f"--{name}", str(value))]


def check_devices(count: int | None) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_DEVICES):
        raise AutopartError(f"The number of devices must be 1 to {MAX_DEVICES}, not {count!r}.")


def with_autocast(options: Mapping[str, Any], stored: str = "") -> dict[str, Any]:
    """Name the dtype of `autocast`: the option's, or the caller's own, or else a stored one."""
    given = options.get("autocast")
    if given is None and "torch" in sys.modules:
        from autopart.ops.autocast import callers_state

        given = callers_state(options.get("device_type") or "cuda")
    name = str(given or stored).removeprefix("torch.")
    if name not in ("", "bfloat16", "float16"):
        raise AutopartError(f"autocast must be bfloat16 or float16, not {given!r}.")
    return {**options, "autocast": name}


def with_defaults_of(options: Mapping[str, Any], profile: Profile | None) -> Mapping[str, Any]:
    """Add a profile's layout and `global_batch`, where the options do not settle those."""
    given = {name: item for name, item in options.items() if item is not None}
    stored: dict[str, Any] = dict(profile.layout) if profile else {}
    if profile and profile.global_batch and "microbatches" not in given:
        stored["global_batch"] = profile.global_batch
    return {**options, **stored, **given}


def grouped(options: Mapping[str, Any], *groups: type) -> list[Any]:
    """Build each group from the options that it has a field for. None stands for the default."""
    fields = {group: [field.name for field in dataclasses.fields(group)] for group in groups}
    known = [name for names in fields.values() for name in names]
    for name in options.keys() - known:
        raise AutopartError(f"There is no option {name!r} here.{suggestion(name, known)}")
    given = {name: value for name, value in options.items() if value is not None}
    return [
        group(**{name: given[name] for name in names if name in given})
        for group, names in fields.items()
    ]
