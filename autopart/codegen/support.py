"""Functions that are copied into the generated files that need them, and so use only torch."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:  # a stage file that needs these has its own copies
    from autopart.kernels.collectives import TensorParallel, own_features


def require_weights(stage: Any) -> None:
    if stage._unloaded:
        raise RuntimeError(
            f"{min(stage._unloaded)} is not loaded. Give load_state_dict the model's "
            "state dict, and constants.safetensors if the header names it. A stage "
            "that was built on the meta device needs assign=True."
        )


def note_loaded(stage: Any, given: Any, prefix: str, options: Any, *_: Any) -> None:
    """Cross off the tensors that `load_state_dict` is about to fill."""
    for name, own in stage.state_dict().items():
        new = given.get(prefix + name)
        kept = new if options.get("assign_to_params_buffers") else own
        is_refused = isinstance(new, Tensor) and (new.shape != own.shape or kept.is_meta)
        if new is not None and not is_refused:
            stage._unloaded.discard(name)


def set_buffer(stage: Any, name: str, values: Tensor) -> None:
    """Give an unsaved buffer its values, on the device of the weights."""
    real = (t for t in (*stage.parameters(), *stage.buffers()) if not t.is_meta)
    values = values.to(next(real, values).device, stage.get_buffer(name).dtype, copy=True)
    path, _, key = name.rpartition(".")
    setattr(stage.get_submodule(path), key, values)
    if not values.is_meta:
        stage._unloaded.discard(name)


def take_unsaved(stage: Any, given: Any, prefix: str, *_: Any) -> None:
    """Let `load_state_dict` fill unsaved buffers too, as from constants.safetensors."""
    saved = stage.state_dict()
    for name, own in list(stage.named_buffers(remove_duplicate=False)):
        if name not in saved and prefix + name in given:
            values = given.pop(prefix + name)
            if values.shape != own.shape:
                raise RuntimeError(f"{name} must be {own.shape}, not {values.shape}.")
            set_buffer(stage, name, values)


def find_tied(stage: Any, given: Any, prefix: str, *_: Any) -> None:
    """Take a tied tensor under any of its names, since a checkpoint may hold only one."""
    for own, names in stage._tied.items():
        for name in (name for name in names if prefix + name in given):
            given.setdefault(prefix + own, given[prefix + name])


def take_own_parts(stage: Any, given: Any, prefix: str, *_: Any) -> None:
    """Cut this rank's part out of each of the model's tensors that the ranks divide."""
    for name, own in stage.state_dict().items():
        whole = given.get(prefix + name, own)
        for axis, (size, part) in enumerate(zip(whole.shape, own.shape, strict=False)):
            if size == part * TensorParallel.mesh.size():
                sections = stage._sections.get(name, [size])
                given[prefix + name] = own_features(whole.detach(), axis, sections)


def take_own_words(stage: Any, given: Any, prefix: str, *_: Any) -> None:
    """Cut this stage's slice out of each table of the whole vocabulary."""
    for name, (start, stop) in stage._words.items():
        if prefix + name in given and len(given[prefix + name]) != stop - start:
            given[prefix + name] = given[prefix + name][start:stop]


def load_weights(self: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Take the model's state dict. Raise if a stage then lacks a tensor."""
    for stage in self.children():
        is_empty = any(tensor.is_meta for tensor in stage.state_dict().values())
        stage.load_state_dict(tensors, strict=False, assign=is_empty)
        if unloaded := getattr(stage, "_unloaded", None):
            raise KeyError(f"{min(unloaded)} is missing. Add constants.safetensors, if any.")
