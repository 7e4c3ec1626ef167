"""Putting a stage under torch's `fully_shard`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from autopart.compat import internals
from autopart.ir.module_paths import is_within
from autopart.runtime.loading.tensors import slots_of


def fully_sharded(
    stage: nn.Module,
    blocks: Sequence[str],
    weights: Mapping[str, nn.Parameter],
    dtype: torch.dtype,
    mesh: DeviceMesh,
    device: torch.device,
) -> dict[str, DTensor]:
    """Shard a stage that is on the meta device, and return its shards by name, without values.

    `weights` take the places of the stage's own, and are gathered in `dtype`: those of each of the
    `blocks` for its call, and the others for the stage's. FSDP leaves all other tensors alone.
    """
    if not weights:
        return {}
    for slot in (slot for slot in slots_of(stage) if slot.name in weights):
        slot.put(weights[slot.name])
    ignored = set(stage.parameters()) - set(weights.values())
    wide = torch.promote_types(dtype, torch.float32)
    policy = MixedPrecisionPolicy(dtype, wide, cast_forward_inputs=False)
    modules = dict(stage.named_modules())
    # A module that only holds others has no call, and one without such weights needs no gather.
    called = [
        p for p in blocks if p in modules and type(modules[p]).forward is not nn.Module.forward
    ]
    units: list[Any] = [modules[p] for p in called if any(is_within(n, p) for n in weights)]
    unit: Any
    for unit in (*units, stage):
        unit.register_forward_hook(_without_views_of_weights)
        options = {"mp_policy": policy, "reshard_after_forward": True, "ignored_params": ignored}
        fully_shard(unit, mesh=mesh, **options)  # type: ignore[call-overload]
        # Each microbatch's loss is already its share of the batch's.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    if device.type == "cuda":  # the host may be too busy with a deep schedule to run ahead
        for unit, following in itertools.pairwise(units):
            unit.set_modules_to_forward_prefetch([following])
    stage.to_empty(device=device)
    return {slot.name: slot.tensor for slot in slots_of(stage) if slot.name in weights}  # type: ignore[misc]


def _without_views_of_weights(module: nn.Module, _: Any, results: Any) -> Any:
    """FSDP is about to free the weights, so a result that views one gets its own memory."""
    gathered = (each for each in module.parameters() if not isinstance(each, DTensor))
    storages = set(map(internals.storage_key, gathered))

    def own(result: Any) -> Any:
        is_view = isinstance(result, Tensor) and internals.storage_key(result) in storages
        return result.clone() if is_view else result

    return tuple(map(own, results)) if isinstance(results, tuple) else own(results)
