"""Serving a module's calls with stages, which are captured for each new kind of call."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from autopart.compat import internals, suspending
from autopart.errors import AutopartError, AutopartWarning, CaptureError, InputError, UncapturedCall
from autopart.ir.plan import Plan
from autopart.ops import autocast
from autopart.ops.modes import in_mode
from autopart.runtime.engine.replay import continuing
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.local import takeover
from autopart.runtime.local.configuration import (
    Configuration,
    checkpointed_modules,
    configuration_of,
    difference,
    without_checkpointing,
)
from autopart.runtime.local.direct_calls import is_own_hook
from autopart.runtime.local.overlap import Overlap

if TYPE_CHECKING:
    from autopart.runtime.generation.stages import Passes

MOST_CAPTURES = 32  # that are kept for one module
# When Transformers' Trainer accumulates gradients, it has the model divide its loss by this.
_LABEL_COUNT = "num_items_in_batch"


class NewCall(NamedTuple):
    """A call to capture, in the mode that the module is in."""

    module: nn.Module
    path: str  # of the module in the whole model
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    autocast: str
    stages_of: Mapping[str, Sequence[int]]  # the planned stages that hold each tensor, by name
    checkpointed: frozenset[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """What all modules of one model share. It never changes."""

    plan: Plan
    devices: Sequence[torch.device]
    # Makes a bundle, and says which of the plan's devices each of its own is.
    capture: Callable[[NewCall], AbstractContextManager[tuple[Bundle, Sequence[int]]]]
    capture_passes: Callable[[NewCall], "Passes"]  # of generation

    def autocast_of_call(self) -> str:
        return autocast.callers_state(self.devices[0].type) or self.plan.autocast

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class _Capture:
    configuration: Configuration
    autocast: str
    checkpointed: frozenset[str]
    stages: Overlap
    pp_ranks: Sequence[int]


class StagedCalls:
    """The handler of a module whose tensors lie on several devices."""

    def __init__(
        self, spread: Spread, module: nn.Module, path: str, alike: list[nn.Module]
    ) -> None:
        """`alike` are its submodules that lie on all the same devices."""
        self._spread, self._path, self._alike = spread, path, alike
        self._captures: list[_Capture] = []  # the one that was used last comes first
        self._memories: dict[str, Any] = {}  # what opaque modules keep between calls, by path
        self._attributes = set(vars(module))
        self._hooks = [hook for each in module.modules() for hook in suspending.hooks_of(each)]
        self._warned: set[str] = set()
        # Those of the last call of `generate`, or why it had none, with what they were made for.
        self._passes: tuple[object, Passes | CaptureError] | None = None

    def add_planned(self, model: nn.Module, bundle: Bundle, checkpointed: frozenset[str]) -> None:
        """Take the bundle that the plan is of, which was captured from the model as it is now."""
        plan = self._spread.plan
        stages = Overlap(bundle, self._spread.devices, plan)
        for training in (False,) if plan.inference else (True, False):
            with in_mode(model, training):
                configuration = self._configuration(model)
            ranks = range(plan.pp_size)
            self._captures.append(
                _Capture(configuration, plan.autocast, checkpointed, stages, ranks)
            )

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if any(map(takeover.is_wrapped, self._alike)):
            # This is a shell, such as PEFT's, and a trainer has put its own code inside. That code
            # runs as it is, and whatever it calls has a handler too.
            return takeover.own_forward(module)(*args, **kwargs)
        if module.training and self._spread.plan.inference:
            raise InputError(
                "This model was planned for inference only. "
                "Call eval(), or parallelize it without `inference`."
            )
        kwargs, configuration = _normalized(kwargs), self._configuration(module)
        state, devices = self._spread.autocast_of_call(), self._devices_now(module)
        checkpointed = checkpointed_modules(module) if module.training else frozenset()
        may_recompute = module.training and torch.is_grad_enabled()

        def run(capture: _Capture) -> Any:
            own = [devices[pp_rank] for pp_rank in capture.pp_ranks]
            with continuing(capture.stages.remembering, self._memories):
                return capture.stages(module, own, args, kwargs)

        reason = ""
        for capture in self._captures:
            if capture.configuration != configuration or capture.autocast != state:
                continue
            if may_recompute and capture.checkpointed != checkpointed:
                continue
            try:
                output = run(capture)
            except UncapturedCall:
                reason = "its arguments or their sizes"
                continue
            self._captures.sort(key=lambda each: each is not capture)
            return output
        stages_of = self._stages_of(module, devices)
        call = NewCall(module, self._path, args, kwargs, state, stages_of, checkpointed)
        output = run(capture := self._captured(call, devices))
        self._keep(capture, reason)
        return output

    def generate(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from autopart.runtime.local.generating import generate  # it imports Transformers

        devices = self._devices_now(module)
        with in_mode(module, False):
            find_passes = functools.partial(self._passes_for, module, devices)
            return generate(module, self._spread.plan, devices, find_passes, args, kwargs)

    def _passes_for(self, module: nn.Module, devices: Sequence[torch.device]) -> "Passes":
        state, stages_of = self._spread.autocast_of_call(), self._stages_of(module, devices)
        hooks = [hook for hook in suspending.hooks_of(module) if not is_own_hook(hook)]
        key = self._configuration(module), state, hooks
        if self._passes is None or self._passes[0] != key:
            call = NewCall(module, self._path, (), {}, state, stages_of, frozenset())
            try:
                with _as_the_original(module, devices, hooks):
                    self._passes = key, self._spread.capture_passes(call)
            except CaptureError as error:
                self._passes = key, error.with_traceback(None)
        if isinstance(found := self._passes[1], CaptureError):
            raise CaptureError(str(found))
        return found

    def _configuration(self, module: nn.Module) -> Configuration:
        # Trainers keep their own books in new private attributes of what they are given.
        added = {name for name in vars(module).keys() - self._attributes if name.startswith("_")}
        return configuration_of(module, added)

    def _captured(self, call: NewCall, devices: Sequence[torch.device]) -> _Capture:
        module = call.module
        self._warn_of_new_hooks(module)
        with _as_the_original(module, devices), self._spread.capture(call) as (bundle, pp_ranks):
            stages = Overlap(bundle, [devices[rank] for rank in pp_ranks], self._spread.plan)
        clear_attributes(module, bundle.interface.unset)
        configuration = self._configuration(module)
        return _Capture(configuration, call.autocast, call.checkpointed, stages, pp_ranks)

    def _keep(self, capture: _Capture, reason: str) -> None:
        if len(self._captures) >= MOST_CAPTURES:
            reason = reason or difference(self._captures[0].configuration, capture.configuration)
            self._warn(
                "limit",
                f"{self._path or 'The model'} has been captured for more than {MOST_CAPTURES} "
                f"kinds of call. The latest differs in {reason or 'its autocast'}. Each new kind "
                "takes as long as a trace, and from now on displaces an old one. Pass a number "
                "that keeps changing as a tensor, or keep it in a buffer, and pad to fewer sizes.",
            )
        self._captures = [capture, *self._captures[: MOST_CAPTURES - 1]]

    def _warn_of_new_hooks(self, model: nn.Module) -> None:
        for path, module in model.named_modules(prefix=self._path):
            hooks = suspending.hooks_of(module) if module is not model else ()
            if any(all(hook is not known for known in self._hooks) for hook in hooks):
                self._warn(
                    f"hooks of {path}",
                    f"The new hook on {path} is traced into the stages, and not called again. What "
                    "it computes takes effect, but no Python side effect does, such as keeping an "
                    "activation. For those, ask the model for outputs.",
                )
                return

    def _devices_now(self, module: nn.Module) -> list[torch.device]:
        """Return the device for each `pp_rank`. They follow the model if it has been moved."""
        planned, placement = self._spread.devices, self._spread.plan.placement
        held = {
            placement[homes[key][0]]: tensor.device
            for part in module.modules()
            if (homes := vars(part).get(takeover.HOMES))
            for tensors in internals.own_tensors(part)
            for key, tensor in tensors.items()
            if tensor is not None and key in homes
        }
        # All of the CPU's indices are one device.
        distinct = {
            planned[rank].type if planned[rank].type == "cpu" else planned[rank] for rank in held
        }
        if len(set(held.values())) < len(distinct):
            self._warn("moved", "The model has been moved, and no longer uses all of its devices.")
        return [held.get(pp_rank, device) for pp_rank, device in enumerate(planned)]

    def _stages_of(self, model: nn.Module, devices: Sequence[torch.device]) -> dict[str, list[int]]:
        """A tensor that is new, such as an adapter's, suits every stage on its device."""
        placement, found = self._spread.plan.placement, {}
        for path, module in model.named_modules(remove_duplicate=False):
            homes = vars(module).get(takeover.HOMES, {})
            for tensors in internals.own_tensors(module):
                for key, tensor in tensors.items():
                    if tensor is not None:
                        near = [
                            s for s, rank in enumerate(placement) if devices[rank] == tensor.device
                        ]
                        found[f"{path}.{key}".lstrip(".")] = homes.get(key, near)
        return found

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, AutopartWarning, stacklevel=2)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StagedCalls":
        memo[id(self)] = twin = object.__new__(StagedCalls)
        vars(twin).update(copy.deepcopy(vars(self) | {"_passes": None}, memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise AutopartError(
            "No other process could load this model. Save its state_dict() instead."
        )


@contextlib.contextmanager
def _as_the_original(
    module: nn.Module, devices: Sequence[torch.device], with_hooks: Sequence[Any] = ()
) -> Iterator[None]:
    """Make a module fit to be captured. Of its own hooks, only those given stay."""
    with (
        suspending.outside_callers_modes(),
        autocast.turned_off(),
        torch.random.fork_rng({device for device in devices if device.type == "cuda"}),
        takeover.handed_back(module),
        suspending.without_own_hooks(module, but=with_hooks),
        without_checkpointing(module),
    ):
        yield


def _normalized(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same call in the form that needs the fewest captures."""
    found = dict(kwargs)
    if (count := found.pop(_LABEL_COUNT, None)) is not None:
        found[_LABEL_COUNT] = count if isinstance(count, Tensor) else torch.tensor(count)
    if found.get("use_cache", False) is None:
        del found["use_cache"]  # it leaves the choice to the model, and capture turns the cache off
    return found


def clear_attributes(model: nn.Module, attributes: Sequence[str]) -> None:
    """Set to None what the original's forward sets, so that no loop reads an old value."""
    for path, _, name in (attribute.rpartition(".") for attribute in attributes):
        vars(model.get_submodule(path))[name] = None
    if attributes:
        message = (
            f"The model's forward sets {attributes[0]}, which here stays None. "
            "If you need it, return it from forward."
        )
        warnings.warn(message, AutopartWarning, stacklevel=4)
