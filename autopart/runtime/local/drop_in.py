"""A copy of a model whose tensors are spread over devices, and whose forward runs the stages."""

import collections
import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autopart.compat import internals
from autopart.errors import AutopartError, AutopartWarning, InputError, first_line
from autopart.frontend.batches import Batch
from autopart.frontend.checkpoints import Weights
from autopart.ops import autocast
from autopart.ops.dtypes import dtype_name
from autopart.ops.modes import in_mode
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, home_pp_ranks, slots_of
from autopart.runtime.local.overlap import Overlap

# When Transformers' Trainer accumulates gradients, it has the model divide its loss by this.
_LABEL_COUNT = "num_items_in_batch"
UnderAutocast = Callable[[str], AbstractContextManager[Bundle]]  # makes the bundle for a dtype


def usable_devices(devices: Sequence[torch.device | str | int] | None) -> list[torch.device]:
    """Return the devices that the user named, by default all GPUs, after trying each."""
    if devices is None:
        devices = range(torch.cuda.device_count())
    if isinstance(devices, str | int | torch.device) or not devices:
        raise AutopartError('Give the devices as a list, such as devices=["cuda:0", "cuda:1"].')
    found = []
    for name in devices:
        try:
            found.append(torch.device(f"cuda:{name}" if isinstance(name, int) else name))
            torch.empty(0, device=found[-1])
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise AutopartError(
                f"Cannot use the device {name!r}: {first_line(error)}\n"
                f"This process sees {torch.cuda.device_count()} GPUs."
            ) from error
    return found


def least_memory(devices: Sequence[torch.device]) -> int | None:
    """Return the smallest GPU's memory. One that is named several times is divided up."""
    gpus = collections.Counter(device for device in devices if device.type == "cuda")
    shares = (torch.cuda.get_device_properties(gpu).total_memory // n for gpu, n in gpus.items())
    return min(shares, default=None)


def trainer_calls(model: nn.Module, batches: Sequence[Batch]) -> list[Batch]:
    """Return the batches as Transformers' Trainer would pass them, where that differs."""
    formals = inspect.signature(model.forward).parameters.values()
    takes_more = any(formal.kind == formal.VAR_KEYWORD for formal in formals)
    if not getattr(model, "accepts_loss_kwargs", takes_more and hasattr(model, "config")):
        return []
    labelled = (batch for batch in batches if isinstance(batch, Mapping) and "labels" in batch)
    return [{**batch, _LABEL_COUNT: torch.tensor(7.0)} for batch in labelled]


def weightless_copy(model: nn.Module) -> nn.Module:
    """Return all that capturing the model again needs, without holding on to its weights."""
    empty = {
        id(weight): nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in model.parameters()
    }
    return _copy(model, empty | {id(buffer): buffer for buffer in model.buffers()})


def _copy(model: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(model, replacements)
    except Exception as error:
        raise AutopartError(
            f"Cannot copy the model: {first_line(error)}\nUse partition and load, which need not."
        ) from error


def spread(
    model: nn.Module,
    bundle: Bundle,
    devices: Sequence[torch.device],
    weights: Weights | None,
    under_autocast: UnderAutocast | None = None,
) -> nn.Module:
    """Return a copy of the model with its tensors on the devices, and the stages as `forward`."""
    tensors = Tensors(bundle, model.state_dict() if weights is None else weights, devices[0])
    homes, state = home_pp_ranks(bundle), bundle.interface.state
    device_of = {value: devices[homes[value]] for value in state if state[value].kind != "constant"}
    placed = {value: tensors.get(value, device) for value, device in device_of.items()}
    replacements: dict[int, Any] = {
        id(own[key]): placed[tensors.value_named[name]].requires_grad_(own[key].requires_grad)
        for own, key, name in slots_of(model)
        if name in tensors.value_named
    }
    module = _copy(model, replacements)
    internals.drop_forward_hooks(module)  # the stages already do what those did
    _clear(module, bundle.interface.unset)
    if hasattr(module, "generate"):
        vars(module)["generate"] = _refuse_generation
    module.forward = _CheckedForward(module, Overlap(bundle, devices), under_autocast)
    # Trainer and accelerate leave a model where it is if they find this.
    vars(module)["hf_device_map"] = {
        name: device.index if device.type == "cuda" and device.index is not None else str(device)
        for value, device in device_of.items()
        for name in state[value].names
    }
    vars(module)["autopart_plan"] = bundle.plan
    return module


def _clear(model: nn.Module, attributes: Sequence[str]) -> None:
    """Set to None what the original's forward sets, so that no loop reads an old value."""
    for path, _, name in (attribute.rpartition(".") for attribute in attributes):
        vars(model.get_submodule(path))[name] = None
    if attributes:
        message = (
            f"The model's forward sets {attributes[0]}, which here stays None. "
            "If you need it, return it from forward."
        )
        warnings.warn(message, AutopartWarning, stacklevel=4)


def _refuse_generation(*args: Any, **kwargs: Any) -> NoReturn:
    raise AutopartError(
        "`generate` needs a key-value cache, which the stages lack. "
        "Save the model, and load it as usual for that."
    )


def _settings(module: nn.Module, is_root: bool) -> dict[str, str]:
    """Return the plain attributes, which capture took as they were."""
    return {
        name: repr(item)
        for name, item in vars(module).items()
        # Trainers keep their own books in the private attributes of what they are given.
        if _is_plain(item) and name != "training" and not (is_root and name.startswith("_"))
    }


def _is_plain(item: Any) -> bool:
    leaves = internals.tree_leaves(item, lambda each: type(each) not in (list, tuple, dict))
    return all(isinstance(leaf, int | float | str | None) for leaf in leaves)


class _CheckedForward:
    """Runs the stages, after checking that the model has not changed in ways they would miss."""

    def __init__(
        self, model: nn.Module, stages: Overlap, under_autocast: UnderAutocast | None
    ) -> None:
        self.__signature__ = inspect.signature(model.forward)
        self._model, self._under_autocast = model, under_autocast
        self._stages = {"": stages}  # by the caller's autocast
        self._parts = {
            path: (module, internals.hook_count(module), _settings(module, not path))
            for path, module in model.named_modules()
        }
        self._modes = {}
        for training in (True, False):
            with in_mode(model, training):
                self._modes[training] = [module.training for module in model.modules()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_modules()
        if (count := kwargs.pop(_LABEL_COUNT, None)) is not None and "labels" in kwargs:
            kwargs[_LABEL_COUNT] = torch.as_tensor(count, dtype=torch.float32)
        stages = self._stages_for_caller()
        return stages(self._tensors(stages), self._model.training, args, kwargs)

    def _stages_for_caller(self) -> Overlap:
        """Return the stages for the caller's autocast. The first call under one captures again."""
        devices = self._stages[""].devices
        state = autocast.callers_state(devices[0].type) if self._under_autocast else ""
        if self._under_autocast and state not in self._stages:
            with (
                autocast.turned_off(),
                torch.inference_mode(False),
                torch.enable_grad(),
                self._under_autocast(state) as bundle,
            ):
                self._stages[state] = Overlap(bundle, devices)
        return self._stages[state]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CheckedForward":
        memo[id(self)] = twin = object.__new__(_CheckedForward)
        memo[id(self._under_autocast)] = self._under_autocast  # it never changes
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise AutopartError(
            "No other process could load this model. Save its state_dict() instead."
        )

    def _check_modules(self) -> None:
        now = dict(self._model.named_modules())
        for path in (*now, *self._parts):
            if path not in self._parts or now.get(path) is not self._parts[path][0]:
                raise _changed(f"{path} has been added, removed or replaced")
        for path, (module, _, settings) in self._parts.items():
            for name in (n for n, was in settings.items() if repr(getattr(module, n, None)) != was):
                if name == "gradient_checkpointing":
                    raise InputError('Leave gradient checkpointing off. Give recompute="always".')
                raise _changed(f"{path}.{name} has changed".lstrip("."))
        for path, (module, hooks, _) in self._parts.items():
            if path and internals.hook_count(module) != hooks:
                raise _changed(f"The hooks of {path} have changed")
        for path, expected in zip(self._parts, self._modes[self._model.training], strict=True):
            if now[path].training != expected:
                call = "train()" if expected else "eval()"
                raise InputError(
                    f"{path} is in another mode than it was captured in. Call {call} on it, or "
                    "give it the mode that you want before `parallelize`."
                )

    def _tensors(self, stages: Overlap) -> dict[int, Tensor]:
        """Return the model's present tensors by value, with the constants of the stages."""
        current = {slot.name: slot.tensor for slot in slots_of(self._model)}
        found = dict(stages.constants)
        for value, state in stages.state.items():
            if value not in found:
                tensor, expected = current.get(state.name), (state.shape, state.dtype)
                if tensor is None or (tensor.shape, dtype_name(tensor.dtype)) != expected:
                    raise _changed(f"{state.name} is no longer {state.dtype} {list(state.shape)}")
                is_untied = any(current.get(name) is not tensor for name in state.names)
                if is_untied and state.kind == "parameter":
                    raise _changed(f"{state.name} is no longer tied")
                found[value] = tensor
        return found


def _changed(what: str) -> InputError:
    return InputError(f"{what} since `parallelize`. Make such changes to the model before that.")
