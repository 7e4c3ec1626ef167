"""A copy of a model whose tensors are spread over devices, and whose forward runs the stages."""

import collections
import copy
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from autopart.compat import internals, suspending
from autopart.errors import AutopartError, first_line
from autopart.frontend.checkpoints import Weights
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors, home_pp_ranks, slots_of
from autopart.runtime.local import takeover
from autopart.runtime.local.direct_calls import DirectCalls, keep_outputs_with_caller
from autopart.runtime.local.staged_calls import Spread, StagedCalls, clear_attributes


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


def spread_copy(
    model: nn.Module,
    bundle: Bundle,
    spread: Spread,
    weights: Weights | None,
    checkpointed: frozenset[str],
) -> nn.Module:
    """Return a copy of the model with its tensors on the devices, and the stages as `forward`.

    `checkpointed` are the modules whose gradient checkpointing the bundle's plan stands in for.
    """
    devices = spread.devices
    tensors = Tensors(bundle, model.state_dict() if weights is None else weights, devices[0])
    homes, state = home_pp_ranks(bundle), bundle.interface.state
    device_of = {value: devices[homes[value]] for value in state if state[value].kind != "constant"}
    placed = {value: tensors.get(value, device) for value, device in device_of.items()}
    replacements: dict[int, Any] = {
        id(own[key]): placed[tensors.value_named[name]].requires_grad_(own[key].requires_grad)
        for own, key, name in slots_of(model)
        if name in tensors.value_named
    }
    try:
        module = copy.deepcopy(model, replacements)
    except Exception as error:
        raise AutopartError(
            f"Cannot copy the model: {first_line(error)}\nUse partition and load, which need not."
        ) from error
    clear_attributes(module, bundle.interface.unset)
    # Trainer and accelerate leave a model where it is if they find this.
    vars(module)["hf_device_map"] = {
        name: device.index if device.type == "cuda" and device.index is not None else str(device)
        for value, device in device_of.items()
        for name in state[value].names
    }
    vars(module)["autopart_plan"] = bundle.plan
    _note_homes(module, bundle)
    handler = _install_handlers(module, spread)
    has_hooks = bool(suspending.hooks_of(module))
    keep_outputs_with_caller(module)
    # The model's own hooks run around its `forward`, and the bundle would do their work again.
    if not has_hooks:
        handler.add_planned(module, bundle, checkpointed)
    return module


def _note_homes(model: nn.Module, bundle: Bundle) -> None:
    """Tell each module which stages use its tensors. That holds wherever PEFT may put it."""
    users = collections.defaultdict(list)
    for index, ports in enumerate(bundle.manifest.stages):
        for value in set(ports.state.values()):
            for name in bundle.interface.state[value].names:
                users[name].append(index)
    for path, module in model.named_modules():
        keys = (key for own in internals.own_tensors(module) for key in own if own[key] is not None)
        vars(module)[takeover.HOMES] = {
            key: users.get(f"{path}.{key}".lstrip("."), [0]) for key in keys
        }


def _install_handlers(model: nn.Module, spread: Spread) -> StagedCalls:
    """Give the modules on several devices stages, and let their other children move tensors."""
    placement = spread.plan.placement
    pp_ranks = {
        module: {
            placement[stages[0]]
            for part in module.modules()
            for stages in vars(part)[takeover.HOMES].values()
        }
        for module in model.modules()
    }
    seen = {model}

    def staged(module: nn.Module, path: str) -> StagedCalls:
        parts = (part for part in module.modules() if part is not module)
        alike = [part for part in parts if pp_ranks[part] == pp_ranks[module]]
        # A wrapper such as PEFT's has no such method itself, and calls that of the model in it.
        if hasattr(type(module), "can_generate") and hasattr(type(module), "generate"):
            vars(module)["generate"] = types.MethodType(_generate, module)
        takeover.take_over(module, handler := StagedCalls(spread, module, path, alike))
        return handler

    def visit_children(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if child in seen or not pp_ranks[child]:
                continue
            seen.add(child)
            is_container = type(child).forward is nn.Module.forward
            is_spread = len(pp_ranks[child]) > 1
            if is_container or is_spread or pp_ranks[child] == pp_ranks[model]:
                visit_children(child, f"{prefix}{name}.")
            if is_spread and not is_container:
                staged(child, prefix + name)
            elif not is_container:
                takeover.take_over(child, DirectCalls(spread.plan.autocast))

    visit_children(model, "")
    return staged(model, "")


def _generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return what the original's `generate` would, in evaluation mode."""
    return takeover.handler_of(model).generate(model, args, kwargs)
