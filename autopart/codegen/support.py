"""Code that is copied into the generated files, and so may use only torch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class WeightsGuard:
    """Has `load_state_dict` fill all of a stage, which may not run until it has."""

    def __init__(
        self,
        stage: nn.Module,
        constants: Callable[[], dict[str, Tensor]] = dict,
        tied: tuple[tuple[str, ...], ...] = (),
    ) -> None:
        self.constants, self.tied = constants, tied
        self.loaded: set[str] = set()
        self.missing: list[str] = []
        self.fill(stage, {}, set())
        self.hooks = [
            stage.register_load_state_dict_pre_hook(self.before_load),
            stage.register_load_state_dict_post_hook(self.after_load),
        ]

    def check(self) -> None:
        if self.missing:
            raise RuntimeError(
                f"{self.missing[0]} is not loaded ({len(self.missing)} missing in all). "
                "Give load_state_dict the model's state dict, and constants.safetensors "
                "if there is one. A stage that was built on the meta device needs assign=True."
            )

    def release(self) -> None:
        """Step aside, for a caller that puts every tensor in its place itself."""
        self.missing = []
        for hook in self.hooks:
            hook.remove()

    @staticmethod
    def tensors(stage: nn.Module) -> dict[str, Tensor]:
        parameters = stage.named_parameters(remove_duplicate=False)
        return dict([*parameters, *stage.named_buffers(remove_duplicate=False)])

    def before_load(self, stage: nn.Module, given: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = self.tensors(stage)
        for names in self.tied:  # a checkpoint may hold just one of these
            found = [given[prefix + name] for name in names if prefix + name in given]
            for name in own.keys() & names if found else ():
                given.setdefault(prefix + name, found[0])
        unsaved = own.keys() - stage.state_dict().keys()
        taken = {name: given.pop(prefix + name) for name in unsaved if prefix + name in given}
        self.loading = prefix, unsaved, taken, rest[-1]

    def after_load(self, stage: nn.Module, result: Any) -> None:
        prefix, unsaved, taken, errors = vars(self).pop("loading")
        saved = self.tensors(stage).keys() - unsaved
        copied = {name for name in saved if prefix + name not in result.missing_keys}
        if not errors:
            self.fill(stage, taken, copied)

    def fill(self, stage: nn.Module, given: dict[str, Tensor], copied: set[str]) -> None:
        """Set the unsaved buffers, tie the weights, and note what is missing."""
        own = self.tensors(stage)
        values = self.constants() | given
        real = [tensor.device for tensor in own.values() if not tensor.is_meta]
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise RuntimeError(f"{name} must be {own[name].shape}, not {value.shape}.")
            device = real[0] if real else value.device
            own[name] = value.detach().to(device, own[name].dtype, copy=True)
        changed = set(values)
        for names in self.tied:
            held = [name for name in names if name in own]
            own |= dict.fromkeys(held, own[held[0]])
            changed.update(held[1:])
        for name in changed:
            path, _, key = name.rpartition(".")
            setattr(stage.get_submodule(path), key, own[name])
        known = self.loaded.union(copied, values)
        self.loaded = {name for name in own if name in known and not own[name].is_meta}
        self.missing = [name for name in own if name not in self.loaded]


def load_weights(self: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Take the model's state dict. Raise if a stage then lacks a tensor."""
    for stage in self.children():
        is_empty = any(tensor.is_meta for tensor in stage.state_dict().values())
        stage.load_state_dict(tensors, strict=False, assign=is_empty)
        if guard := getattr(stage, "_weights_guard", None):
            guard.check()
