"""Writing a plain model, with a LoRA adapter added to its weights. No rank holds all of it."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from autopart.errors import InputError
from autopart.frontend import lora
from autopart.frontend.checkpoints import ADAPTER_FILE, Checkpoint
from autopart.runtime.checkpoint.saving import in_stored_form, whole_tensors, write_model
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.rank_state import RankState


def check_can_merge(bundle: Bundle) -> None:
    if not bundle.source.lora:
        raise InputError("--merge is for a bundle that was partitioned with --lora.")
    state = bundle.interface.state.values()
    for name in (each.name for each in state if lora.is_factor(each.name)):
        layer = f"{name.partition('.lora_')[0]}.base_layer.weight"
        if not any(each.names == (layer,) for each in state):
            raise InputError(f"{name} adapts a shared or fused weight. Leave out --merge.")


def save_merged(pipe: RankState, adapter_folder: Path, path: Path) -> None:
    """All ranks call this at once, after the adapter has been saved."""
    write_model(pipe, path, _merged(pipe, Checkpoint(adapter_folder / ADAPTER_FILE)))


def _merged(pipe: RankState, adapter: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    state, settings = pipe.bundle.interface.state, pipe.bundle.source.lora
    assert settings is not None
    # A head that is trained whole has its original beside it.
    kept = [v for v, each in state.items() if each.in_checkpoint and not lora.is_factor(each.name)]
    kept = [value for value in kept if ".original_module." not in state[value].name]
    for value, tensor in whole_tensors(pipe, kept):
        layer = state[value].name.removesuffix(".base_layer.weight")
        if f"{layer}.lora_A.weight" in adapter:
            down, up = (adapter[f"{layer}.lora_{each}.weight"].float() for each in "AB")
            change = (up @ down * (settings.alpha / settings.rank)).to(tensor.device)
            module = pipe.bundle.skeleton.get_submodule(lora.plain_name(f"{layer}.")[:-1])
            is_transposed = not hasattr(module, "in_features")  # as GPT-2's are
            tensor = (tensor.float() + (change.T if is_transposed else change)).to(tensor.dtype)
        yield from in_stored_form(
            pipe.bundle, list(map(lora.plain_name, state[value].names)), tensor
        )
