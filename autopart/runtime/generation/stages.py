"""The stages of prefill and decode that one process runs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autopart.errors import CaptureError, FileError
from autopart.ir.generation import DECODE_FOLDER, LOGITS, CacheLayout
from autopart.ir.interface import StateTensor
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Slot, slots_of


class PassBundles(NamedTuple):
    prefill: Bundle
    decode: Bundle
    prefill_placement: Sequence[int]  # the `pp_rank` of each stage
    decode_placement: Sequence[int]

    @classmethod
    def stored_in(cls, bundle: Bundle) -> "PassBundles":
        decode = Bundle(bundle.folder / DECODE_FOLDER)
        assert bundle.plan.generation is not None
        if decode.plan.stages != bundle.plan.generation.decode_stages:
            raise FileError(f"{decode.folder} is of another plan. Run `autopart partition` again.")
        return cls(bundle, decode, bundle.plan.placement, decode.plan.placement)


class PassStages:
    def __init__(self, bundle: Bundle, placement: Sequence[int], own: Sequence[int]) -> None:
        """`placement` has the `pp_rank` of each stage, and `own` those of this process."""
        self.manifest, self.placement = bundle.manifest, placement
        self.variant = bundle.interface.variants[0]
        self.modules = {s: bundle.stage(s).eval() for s, at in enumerate(placement) if at in own}
        self.totals = bundle.totals()
        self.returned = dict(
            zip(self.variant.output.values(), self.variant.output.keys, strict=True)
        )
        self.logits = next(value for value, name in self.returned.items() if name == LOGITS)
        self.constants = {name: tensor.clone() for name, tensor in bundle.constants().items()}

    def slots(self) -> Iterator[tuple[Slot, StateTensor, int | None]]:
        """Yield each with its tensor's description and `pp_rank`. `totals` runs on the host."""
        state = {
            name: each for each in self.manifest.interface.state.values() for name in each.names
        }
        places = [(each, self.placement[stage]) for stage, each in self.modules.items()]
        for module, pp_rank in [*places, (self.totals or nn.Module(), None)]:
            yield from ((slot, state[slot.name], pp_rank) for slot in slots_of(module))

    def channels(self) -> set[tuple[int, int]]:
        """Return each `pp_rank` that sends to another, with that one."""
        pairs = {
            (self.placement[stage], self.placement[reader])
            for stage, ports in enumerate(self.manifest.stages)
            for port in ports.results
            for reader in port.readers
        }
        return {pair for pair in pairs if pair[0] != pair[1]}


@dataclasses.dataclass(frozen=True)
class Passes:
    prefill: PassStages
    decode: PassStages

    @classmethod
    def of(cls, bundles: PassBundles, own: Sequence[int]) -> "Passes":
        """Build the stages of some `pp_rank`s, without tensors."""
        return cls(
            PassStages(bundles.prefill, bundles.prefill_placement, own),
            PassStages(bundles.decode, bundles.decode_placement, own),
        )

    def __post_init__(self) -> None:
        lasts = (each.manifest.stages[-1].results for each in (self.prefill, self.decode))
        has_logits = all(
            any(port.value == each.logits for port in ports)
            for each, ports in zip((self.prefill, self.decode), lasts, strict=True)
        )
        if not has_logits or self.prefill.placement[-1] != self.decode.placement[-1]:
            raise CaptureError("Its two passes do not end on the same device.")

    @property
    def layout(self) -> CacheLayout:
        assert self.prefill.manifest.cache is not None
        return self.prefill.manifest.cache

    @property
    def driver(self) -> int:
        """The `pp_rank` that gets the logits."""
        return self.decode.placement[-1]

    def fill(self, held: Mapping[str, Tensor], devices: Mapping[int, torch.device]) -> None:
        """Give the stages the model's tensors as they are now. `devices` is by `pp_rank`."""
        copies: dict[tuple[int, torch.device], Tensor] = {}
        for stages in (self.prefill, self.decode):
            for slot, state, pp_rank in stages.slots():
                is_held = state.kind != "constant" and state.name in held
                tensor = (held if is_held else stages.constants)[state.name]
                device = torch.device("cpu") if pp_rank is None else devices[pp_rank]
                if (key := (id(tensor), device)) not in copies:
                    copies[key] = tensor.detach().to(device)
                slot.put(copies[key])

    def empty(self) -> None:
        """Let go of the tensors, of which some may be copies."""
        for stages in (self.prefill, self.decode):
            for slot, _, _ in stages.slots():
                slot.put(slot.tensor.to("meta"))

    def row_bytes(self, capacities: Mapping[str, int]) -> dict[int, int]:
        """Return by `pp_rank` what the cache takes for one sequence."""
        sizes = {each.name: each.row_bytes(capacities) for each in self.layout.tensors}
        found = dict.fromkeys(self.decode.placement, 0)
        for ports, pp_rank in zip(self.decode.manifest.stages, self.decode.placement, strict=True):
            found[pp_rank] += sum(sizes.get(str(each), 0) for each in ports.arguments.values())
        return found
