"""The cuts, the placement and the schedule, with what the simulator predicts for them."""

import functools
import shlex
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import field
from msgspec.structs import asdict

from autopart.errors import AutopartError, suggestion
from autopart.ir import periods, schedule
from autopart.ir.cluster import Cluster, in_base_units
from autopart.ir.files import Document, Record, digest, require
from autopart.ir.mesh import Mesh, Shard
from autopart.ir.periods import PeriodTimes, StaleRule
from autopart.ir.profile import Origin
from autopart.ir.schedule import Action, Schedule
from autopart.ir.sizes import BATCH, SEQ
from autopart.ir.targets import TARGETS

Optimizer = Literal["sgd", "adamw", "adafactor"]
COMMUNICATORS = "communicators"  # a kind of memory, which only plans for GPUs list
SYNCHRONOUS = "synchronous"  # a baseline, which only asynchronous plans have
MAX_MICROBATCHES = 16384
MAX_SCHEDULE = 2**18  # a replica's devices times its microbatches


def describe_costs(origin: Origin, cluster: Cluster) -> str:
    """Say where a plan's costs come from: its profile, data sheets, or both."""
    sources = []
    if any(not device.hardware for device in cluster.devices):
        sources.append(str(origin))
    for sheet in sorted({str(device.hardware) for device in cluster.devices} - {""}):
        sources.append(f"estimated from the {sheet} data sheet")
    if any(device.speed != 1 for device in cluster.devices):
        sources.append("scaled by the cluster file's speeds")
    return "; ".join(dict.fromkeys(sources))


def is_within_limits(pp_size: int, microbatches: int) -> bool:
    return microbatches <= MAX_MICROBATCHES and pp_size * microbatches <= MAX_SCHEDULE


def check_size(pp_size: int, microbatches: int) -> None:
    if not is_within_limits(pp_size, microbatches):
        raise AutopartError(
            f"A pipeline of {pp_size} devices and {microbatches} microbatches is too large. The "
            f"limits are {MAX_MICROBATCHES:,} microbatches, and {MAX_SCHEDULE:,} for their "
            "product. Use --replicas, or fewer --microbatches: a step takes any number of rows."
        )


class Anchor(Record, frozen=True):
    """Names an op: the one at this position among those directly in this module."""

    module: str
    position: int = 0


class Stage(Record, frozen=True):
    start: Anchor
    device: int
    recompute: bool = False  # all of it, as an action of its own
    recomputed_blocks: tuple[str, ...] = ()  # each inside the backward pass
    recomputed_ops: tuple[Anchor, ...] = ()  # each when backward first needs what it made
    sharded_blocks: tuple[str, ...] = ()  # under `--shard full`, each is gathered by itself


class Transfer(Record, frozen=True):
    """What one stage hands to another for each microbatch: gradients, if to an earlier one."""

    source: int
    target: int
    values: tuple[str, ...]
    bytes: int


class StageFigures(Record, frozen=True):
    modules: str
    parameters: int
    forward: float
    backward: float
    recomputation: float
    saved_bytes: int  # for each microbatch in flight
    working_bytes: int  # that one pass needs on top of those, with backward unsplit
    seconds: dict[str, float]  # of each kind of action, with all that the runtime adds
    parts: dict[str, float]  # the seconds of a microbatch in each block or other outer module


class DeviceFigures(Record, frozen=True):
    parameters: int
    busy: float
    memory: dict[str, int]  # by kind, at the peak
    spare: int = 0  # of the peak, what only an optimizer that is not fused needs

    @property
    def peak_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def peak_in_bench(self) -> int:
        """Its optimizer is fused, and it measures torch's allocator, which has no communicators."""
        return self.peak_memory - self.spare - self.memory.get(COMMUNICATORS, 0)


class Suggestion(Record, frozen=True):
    """Other options, whose plan has been simulated and found to be faster."""

    change: str  # in words
    flags: tuple[str, ...]  # all that follows `autopart plan PROFILE`
    gain: float  # its rows a second, over the plan's

    def command(self, profile: str) -> str:
        path = f"./{profile}" if profile.startswith("-") else profile
        return shlex.join(["autopart", "plan", path, *self.flags])

    def sentence(self, profile: str) -> str:
        return f"{self.change} ({self.gain:.2f}x the throughput): {self.command(profile)}"


class Alternative(Record, frozen=True):
    """A layout that the search compared, with the best microbatch size that it found for it."""

    replicas: int
    pp_size: int
    tensor_parallel: int
    shard: Shard
    split_vocabulary: bool
    microbatch_size: int
    seconds: float | None  # of a step and its update; None does not fit
    bottleneck: str = ""  # the cause that costs it most beside compute
    loss: float = 0.0  # that cause's share of its time
    is_chosen: bool = False


class Prediction(Record, frozen=True):
    step_time: float
    lower_bound: float
    balance: float
    utilization: float
    stages: tuple[StageFigures, ...]
    devices: tuple[DeviceFigures, ...]
    baselines: dict[str, float | None]  # of those that have enough blocks; None does not fit
    shares: dict[str, float]  # of the mean device's step, by cause
    bottleneck: str  # one of those causes
    advice: str
    relayed: tuple[Transfer, ...] = ()  # the transfers of a target that passes values along
    update_time: float | None = None  # of the optimizer, after the step; older plans lack it
    model_flops: float = 0.0  # that a step needs over all replicas, without recomputation
    peak_flops: float = 0.0  # in a second, of all devices together, if each has a data sheet
    suggestions: tuple[Suggestion, ...] = ()  # best first; `advice` is the first as a sentence
    baseline_updates: dict[str, float] = field(default_factory=dict)  # of `ddp` and `fsdp`
    alternatives: tuple[Alternative, ...] = ()  # fastest first
    period: PeriodTimes | None = None  # under staleness, where `step_time` has the update in it


class Generation(Record, frozen=True):
    """What a plan for generation has beside its `stages`, which are those of prefill.

    Its step is one group of sequences for each of the schedule's microbatches, from their prompts
    to their last new tokens.
    """

    new_tokens: int
    group_size: int  # sequences
    decode_stages: tuple[Stage, ...]
    decode_figures: tuple[StageFigures, ...]
    token_time: float  # from one token of a sequence to its next, with all groups in flight
    first_token_time: float  # of one prompt alone, as is the next
    single_token_time: float
    sequences_that_fit: int


class UncheckedPlan(Document, frozen=True, kw_only=True):
    """A plan as its file has it, whose parts may no longer agree if it has been edited."""

    FORMAT: ClassVar[str] = "plan"
    VERSION: ClassVar[int] = 2
    REMEDY: ClassVar[str] = "`autopart plan PROFILE -n N` writes one."

    model: str
    graph: str  # the profile's fingerprint
    origin: str  # of the costs
    dtype: str
    sizes: dict[str, int]  # of one microbatch
    optimizer: Optimizer
    inference: bool
    replicas: int  # replica r runs on the cluster's r-th run of devices: see `Mesh`
    repeat_small_layers: bool  # whether each stage runs the `repeatable` ops that it needs
    coupled: tuple[str, ...]
    notes: tuple[str, ...]
    stages: tuple[Stage, ...]
    # These two follow from the rest, so an editor may delete them. With `()` or `tuple` as its
    # default, an empty `transfers` would not be written, and older plans would count as edited.
    transfers: tuple[Transfer, ...] = field(default_factory=lambda: ())
    prediction: Prediction = Prediction(0, 0, 0, 0, (), (), {}, {}, "", "")
    cluster: Cluster
    schedule: Schedule
    target: str = ""  # that it was solved for, and that the prediction is for
    profile: str = ""  # its path as seen from the plan, where it does not lie beside it
    autocast: str = ""  # as in its profile
    inner_autocast: tuple[str, ...] = ()  # likewise
    compiled: bool = False  # whether the stages run under `torch.compile`
    gathers: bool = False  # whether the last stage runs once, on what all microbatches give it
    profiled_rows: int = 0  # in a microbatch of its profile, if `sizes` has another number
    tokens: int = 0  # that a whole run is to train on, for `hours`
    shard: Shard = "none"
    tensor_parallel: int = 1  # the devices that share each stage
    split_vocabulary: bool = False
    whole_logits: bool = False  # whether no head runs in chunks, however large
    generation: Generation | None = None
    stale_rule: StaleRule = ""  # with one, the schedule is a period: see `periods.py`
    # Of the actions, the schedule's name and the whole, as it was written.
    fingerprints: tuple[str, str, str] = ("", "", "")

    @classmethod
    def in_base_units(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "cluster" not in fields:
            return fields
        return fields | {"cluster": in_base_units(fields["cluster"])}

    def changed(self, **fields: Any) -> "UncheckedPlan":
        """As `replace`, which would check a `Plan`'s whole schedule again."""
        return UncheckedPlan(**asdict(self) | fields)

    def current_fingerprints(self) -> tuple[str, str, str]:
        whole = self.changed(profile="", fingerprints=("", "", ""))
        return self._actions_digest(), digest(self.schedule.name), digest(whole)

    def _actions_digest(self) -> str:
        return digest([line.split() for line in self.schedule.devices])

    def checked(self) -> "Plan":
        """Return it as a `Plan`, or raise `ValueError` if its parts disagree."""
        return Plan(**asdict(self.changed(profile="")))

    def sealed(self) -> "Plan":
        """Return it checked, and with new fingerprints, so that it does not count as edited."""
        return self.changed(fingerprints=self.current_fingerprints()).checked()

    @property
    def is_edited(self) -> bool:
        return self.fingerprints != self.current_fingerprints()

    @property
    def has_edited_actions(self) -> bool:
        return bool(self.schedule.devices) and self.fingerprints[0] != self._actions_digest()

    @property
    def has_edited_name(self) -> bool:
        return self.fingerprints[1] != digest(self.schedule.name)

    def has_costs_from(self, origin: Origin) -> bool:
        """Say whether a profile of that origin would have given the plan its costs."""
        return self.origin == describe_costs(origin, self.cluster)

    @property
    def staleness(self) -> int:
        """By how many updates a step's weights may lag."""
        return int(bool(self.stale_rule))

    @property
    def depth(self) -> int:
        """Another name for `pp_size`."""
        return self.pp_size

    @property
    def pp_size(self) -> int:
        """The number of devices in one replica, with a tensor-parallel group counted as one."""
        return len(self.cluster.devices) // self.replicas // self.tensor_parallel

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.replicas, self.pp_size, self.tensor_parallel)

    @property
    def divides_stages(self) -> bool:
        """Whether the stage files hold only parts of some tensors."""
        return self.tensor_parallel > 1 or self.split_vocabulary

    @property
    def has_dtensors(self) -> bool:
        """Whether `Pipeline.parameters` gives DTensors."""
        return self.tensor_parallel > 1 or self.shard != "none"

    @property
    def layout_flags(self) -> list[str]:
        """The flags that divide tensors, of those that it has."""
        flags = {
            f"--shard {self.shard}": self.shard != "none",
            f"--tensor-parallel {self.tensor_parallel}": self.tensor_parallel > 1,
            "--split-vocabulary": self.split_vocabulary,
        }
        return [flag for flag, is_on in flags.items() if is_on]

    @property
    def rows(self) -> int:
        """The rows in a step, over all replicas."""
        each = self.generation.group_size if self.generation else self.sizes.get(BATCH, 1)
        return self.schedule.microbatches * self.replicas * each

    @property
    def iteration_time(self) -> float:
        """The seconds from the start of one step to that of the next, with the update."""
        return self.prediction.step_time + (self.prediction.update_time or 0.0)

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.iteration_time

    @property
    def tokens_per_second(self) -> float | None:
        """Of input tokens, or else generated ones. None if the rows are not sequences."""
        if self.generation:
            return self.rows_per_second * self.generation.new_tokens
        return self.rows_per_second * self.sizes[SEQ] if SEQ in self.sizes else None

    @property
    def hours(self) -> float | None:
        """For its `tokens`, which count rows if those are not sequences."""
        return self.tokens / (self.tokens_per_second or self.rows_per_second) / 3600 or None

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilization, or None where the devices have no data sheet."""
        needed, peak = self.prediction.model_flops, self.prediction.peak_flops
        return needed / self.iteration_time / peak if needed and peak else None

    @property
    def is_half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def needs_loss_scale(self) -> bool:
        """Whether backward runs in float16, where small gradients vanish."""
        return "float16" in (self.dtype, self.autocast, *self.inner_autocast)

    @property
    def placement(self) -> list[int]:
        return [stage.device for stage in self.stages]

    @property
    def edges(self) -> list[tuple[int, int]]:
        return [(transfer.source, transfer.target) for transfer in self.transfers]

    @property
    def simulated_transfers(self) -> tuple[Transfer, ...]:
        return self.prediction.relayed or self.transfers

    def usable_memory(self, pp_rank: int) -> int:
        """Return the least that this device has in any replica."""
        ranks = self.mesh.ranks(pp_ranks=[pp_rank])
        return min(self.cluster.devices[rank].usable_memory for rank in ranks)

    @property
    def fullest(self) -> int:
        """The device that uses the largest share of its memory."""
        used = [
            d.peak_memory / self.usable_memory(i) for i, d in enumerate(self.prediction.devices)
        ]
        return used.index(max(used))

    @property
    def fits(self) -> bool:
        return self.prediction.devices[self.fullest].peak_memory <= self.usable_memory(self.fullest)

    @property
    def layout(self) -> str:
        """A fingerprint of what the stage files depend on."""
        cuts: list[object] = [(stage.start, stage.recomputed_blocks) for stage in self.stages]
        if any(stage.recomputed_ops for stage in self.stages):
            cuts.append([stage.recomputed_ops for stage in self.stages])
        if self.generation:
            cuts.append(self.generation.decode_stages)
        if self.divides_stages:
            cuts.append([self.tensor_parallel, self.split_vocabulary])
        return digest(
            [self.graph, self.repeat_small_layers, cuts, *([True] if self.gathers else [])]
        )

    def check_outline(self) -> None:
        """Raise `ValueError` unless its target, placement and counts make sense."""
        count = len(self.cluster.devices)
        nearest = suggestion(self.target, TARGETS)
        require(self.target in TARGETS, f"there is no target {self.target!r}.{nearest}")
        divides = self.replicas >= 1 and count % self.replicas == 0
        require(divides, f"`replicas` must divide its {count} devices")
        degree, each = self.tensor_parallel, count // self.replicas
        divides = degree >= 1 and each % degree == 0
        require(divides, f"`tensor_parallel` must divide the {each} devices of a replica")
        require(self.shard == "none" or self.replicas > 1, "`shard` needs several `replicas`")
        require(
            set(self.placement) == set(range(self.pp_size)),
            f"its stages must use each device from 0 to {self.pp_size - 1} and no other, since the "
            f"cluster has {count} and `replicas` is {self.replicas}",
        )
        is_in_range = 1 <= self.schedule.microbatches <= MAX_MICROBATCHES
        require(is_in_range, f"`microbatches` must be 1 to {MAX_MICROBATCHES}")
        is_plain = not (self.inference or self.target or self.gathers or self.layout_flags)
        require(is_plain or not self.stale_rule, "its other settings rule out a `stale_rule`")

    def check_actions(self, edges: Iterable[tuple[int, int]]) -> None:
        kind = self.inference, self.gathers, self.stale_rule
        _check_actions(self.schedule, self.stages, tuple(edges), *kind)


@functools.lru_cache(maxsize=1)  # a plan is sealed again with its notes and its advice
def _check_actions(
    written: Schedule,
    stages: tuple[Stage, ...],
    edges: tuple[tuple[int, int], ...],
    inference: bool,
    gathers: bool,
    stale_rule: StaleRule,
) -> None:
    actions, placement = written.actions(), [stage.device for stage in stages]
    try:
        if stale_rule:
            periods.check(actions, placement, edges, written.microbatches, stale_rule)
        else:
            schedule.check(actions, placement, edges, written.microbatches, not inference)
    except schedule.PostOrderError:
        # That error promises that all else is sound.
        _check_work(actions, stages, written.microbatches, gathers)
        raise
    _check_work(actions, stages, written.microbatches, gathers)


def _check_work(
    actions: list[list[Action]], stages: tuple[Stage, ...], microbatches: int, gathers: bool
) -> None:
    for own in actions if gathers else ():
        are_forward = [a.is_forward for a in own if a.kind not in schedule.TRANSFERS]
        is_sorted = are_forward == sorted(are_forward, reverse=True)
        require(is_sorted, "with `gathers`, each device must do all its forwards first")
    recomputes = [a.stage for own in actions for a in own if a.kind == schedule.RECOMPUTE]
    for stage in dict.fromkeys(recomputes):
        require(stages[stage].recompute, f"stage {stage} is not marked `recompute`")
    expected = sum(stage.recompute for stage in stages) * microbatches
    require(len(recomputes) == expected, "a stage marked `recompute` lacks R actions")


class Plan(UncheckedPlan, frozen=True):
    """A plan whose parts agree, and whose schedule does all the work and cannot deadlock."""

    def __post_init__(self) -> None:
        self.check_outline()
        count, figures = len(self.stages), self.prediction
        require(all(0 <= end < count for edge in self.edges for end in edge), "a transfer is stray")
        has_devices = len(figures.devices) == len(self.schedule.devices) == self.pp_size
        has_period = bool(figures.period) == bool(self.stale_rule)
        require(has_devices and has_period and len(figures.stages) == count, "figures are missing")
        require(figures.step_time > 0 and figures.lower_bound > 0, "a time is out of range")
        self.check_actions(self.edges)

    def for_tokens(self, tokens: int | None) -> "Plan":
        """Return it with the length of a whole run, if one is given."""
        return self.changed(tokens=tokens).sealed() if tokens else self
