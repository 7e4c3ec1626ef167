"""An optimizer's state under the parameters' names, which any split can read."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import FileError, InputError
from autopart.ir.checkpoint import OptimizerState
from autopart.ops.dtypes import dtype_name
from autopart.runtime.checkpoint.gathering import Held
from autopart.runtime.precision import MixedPrecision
from autopart.runtime.rank_state import RankState

# How an update is computed on this device, and not what it is.
_LOCAL = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


class NamedOptimizer:
    """An optimizer, plain or in `MixedPrecision`, with its parameters known by name."""

    def __init__(self, optimizer: torch.optim.Optimizer, pipe: RankState) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"The second argument is the optimizer, not a {type(optimizer).__name__}. "
                "Other data goes in `extra`."
            )
        self._inner, self._pipe, masters = optimizer, pipe, {}
        state, weights = pipe.bundle.interface.state, dict(pipe.named_parameters())
        self._values = {state[value].name: value for value in pipe.tensors}
        if isinstance(optimizer, MixedPrecision):
            self._inner, masters = optimizer.inner, optimizer.masters
        self._name_of = {masters.get(weight, weight): name for name, weight in weights.items()}
        self._masters = {n: masters[w] for n, w in weights.items() if masters.get(w, w) is not w}
        # A DTensor that is wider than its weight is that one's master copy.
        self._masters |= {
            n: w for n, w in weights.items() if dtype_name(w.dtype) != state[self._values[n]].dtype
        }
        if any(p not in self._name_of for g in self._inner.param_groups for p in g["params"]):
            raise InputError(
                "The optimizer has a parameter that is not this pipeline's. "
                "If it is wrapped in MixedPrecision, pass the wrapper."
            )

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Held]]:
        """Return the JSON data, and the tensors by the keys under which they are stored."""
        groups, state = [], {}
        tensors = {f"{n}:master copy": Held(self._values[n], t) for n, t in self._masters.items()}
        for group in self._inner.param_groups:
            own = {self._name_of[parameter]: parameter for parameter in group["params"]}
            settings = {key: value for key, value in group.items() if key not in _LOCAL}
            groups.append([_as_json(settings), list(own)])
            for name, parameter in own.items():
                items = self._inner.state.get(parameter, {})
                for key, item in ((k, v) for k, v in items.items() if isinstance(v, Tensor)):
                    is_elementwise = self._is_elementwise(name, key, item, parameter.shape)
                    tensors[f"{name}:{key}"] = Held(self._values[name], item, is_elementwise)
                state[name] = {k: None if isinstance(v, Tensor) else [v] for k, v in items.items()}
                if any(isinstance(item, list | tuple | dict) for item in items.values()):
                    raise InputError("Cannot save this optimizer's state: it holds a container.")
        kind = type(self._inner).__name__
        return {"kind": kind, "groups": groups, "state": _as_json(state)}, tensors

    def _is_elementwise(self, name: str, key: str, item: Tensor, shape: Sequence[int]) -> bool:
        """Raise for other state than numbers, if the ranks have only some of its weight each."""
        is_elementwise = key != "step" and item.shape == tuple(shape)
        if not is_elementwise and item.dim() and not self._pipe.slices.is_whole(self._values[name]):
            raise InputError(
                f"The optimizer's {key} for {name} has another shape than that weight, so it "
                f"cannot be divided or joined under {self._pipe.plan.layout_flags[0]}."
            )
        return is_elementwise

    def _own(self, stored: Mapping[str, Tensor], name: str, key: str) -> Callable[[], Tensor]:
        """Check a stored tensor, and return what reads this rank's elements of it."""
        whole, pipe, value = _read(stored, f"{name}:{key}"), self._pipe, self._values[name]
        if not self._is_elementwise(name, key, whole, pipe.bundle.interface.state[value].shape):
            return whole.clone
        return lambda: pipe.weights.spread(
            value, pipe.slices.take(value, pipe.rank, whole).to(pipe.device, copy=True)
        )

    def loader(self, saved: OptimizerState, stored: Mapping[str, Tensor]) -> Callable[[], None]:
        """Check that the state suits this optimizer, and return what loads it."""
        if saved.kind != (kind := type(self._inner).__name__):
            raise InputError(f"The checkpoint's optimizer is {saved.kind}, and this is {kind}.")
        whole: dict[str, Any] = self._inner.state_dict() | {"state": {}}
        for group, packed in zip(self._inner.param_groups, whole["param_groups"], strict=True):
            names = [self._name_of[parameter] for parameter in group["params"]]
            chosen = {saved.group_of[n]: n for n in names if n in saved.group_of}
            if len(chosen) > 1:
                raise InputError(
                    f"{' and '.join(list(chosen.values())[:2])} were saved with different "
                    "optimizer settings, and are now in one group. Group them as they were."
                )
            # Even an empty group needs the keys that a learning-rate scheduler looks for.
            settings = saved.groups[next(iter(chosen), 0)] if chosen or not names else {}
            packed |= {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}
            for index, name in zip(packed["params"], names, strict=True):
                if items := saved.state.get(name):
                    whole["state"][index] = {
                        key: self._own(stored, name, key) if plain is None else plain[0]
                        for key, plain in items.items()
                    }

        def load() -> None:
            self._inner.state.clear()  # so that two copies are never held
            for items in whole["state"].values():
                items |= {key: read() for key, read in items.items() if callable(read)}
            self._inner.load_state_dict(whole)
            for name, master in self._masters.items():
                if f"{name}:master copy" in stored:
                    master.copy_(self._own(stored, name, "master copy")())

        return load


def merged(parts: Sequence[dict[str, Any]], **scaling: Any) -> OptimizerState:
    """Put together what each rank's `to_stored` gave."""
    if len(kinds := {part["kind"] for part in parts}) > 1:
        raise InputError(f"The ranks have different optimizers: {', '.join(sorted(kinds))}.")
    groups: list[dict[str, Any]] = []
    group_of: dict[str, int] = {}
    for settings, names in (group for part in parts for group in part["groups"]):
        if settings not in groups:
            groups.append(settings)
        group_of |= dict.fromkeys(names, groups.index(settings))
    state = {name: items for part in parts for name, items in part["state"].items() if items}
    return OptimizerState(kinds.pop(), tuple(groups), group_of, state, **scaling)


def _read(stored: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in stored:
        raise FileError(f"The checkpoint is damaged: it holds no {key}.")
    return stored[key]


def _as_json(data: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(data, allow_nan=False, default=float))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot save this optimizer's state: {error}.") from error
