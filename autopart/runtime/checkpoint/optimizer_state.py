"""An optimizer's state under the parameters' names, which any split can read."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopart.errors import FileError, InputError
from autopart.ir.checkpoint import OptimizerState
from autopart.runtime.precision import MixedPrecision

# How an update is computed on this device, and not what it is.
_LOCAL = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


class NamedOptimizer:
    """An optimizer, plain or in `MixedPrecision`, with its parameters known by name."""

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"The second argument is the optimizer, not a {type(optimizer).__name__}. "
                "Other data goes in `extra`."
            )
        self._inner, masters = optimizer, {}
        if isinstance(optimizer, MixedPrecision):
            self._inner, masters = optimizer.inner, optimizer.masters
        self._name_of = {masters.get(weight, weight): name for name, weight in weights.items()}
        self._masters = {n: masters[w] for n, w in weights.items() if masters.get(w, w) is not w}
        if any(p not in self._name_of for g in self._inner.param_groups for p in g["params"]):
            raise InputError(
                "The optimizer has a parameter that is not this pipeline's. "
                "If it is wrapped in MixedPrecision, pass the wrapper."
            )

    def to_stored(self, names: set[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the JSON data and the tensors for some of the parameters."""
        groups, state = [], {}
        tensors = {f"{n}:master copy": master for n, master in self._masters.items() if n in names}
        for group in self._inner.param_groups:
            own = {self._name_of[p]: p for p in group["params"] if self._name_of[p] in names}
            settings = {key: value for key, value in group.items() if key not in _LOCAL}
            groups.append([_as_json(settings), list(own)])
            for name, parameter in own.items():
                items = self._inner.state.get(parameter, {})
                tensors |= {f"{name}:{k}": v for k, v in items.items() if isinstance(v, Tensor)}
                state[name] = {k: None if isinstance(v, Tensor) else [v] for k, v in items.items()}
                if any(isinstance(item, list | tuple | dict) for item in items.values()):
                    raise InputError("Cannot save this optimizer's state: it holds a container.")
        kind = type(self._inner).__name__
        return {"kind": kind, "groups": groups, "state": _as_json(state)}, tensors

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
                        key: _read(stored, f"{name}:{key}") if plain is None else plain[0]
                        for key, plain in items.items()
                    }

        def load() -> None:
            self._inner.state.clear()  # so that two copies are never held
            for items in whole["state"].values():
                items |= {k: v.clone() for k, v in items.items() if isinstance(v, Tensor)}
            self._inner.load_state_dict(whole)
            for name, master in self._masters.items():
                if f"{name}:master copy" in stored:
                    master.copy_(stored[f"{name}:master copy"])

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
