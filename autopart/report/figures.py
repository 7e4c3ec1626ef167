"""A plan's figures as plain data."""

from typing import Any

import msgspec

from autopart.ir.plan import Plan
from autopart.report import advice, generation
from autopart.report.words import stages_on

_BASELINES = ("equal_blocks", "best_blocks", "ddp", "fsdp")


def figures(plan: Plan, profile: str = advice.UNKNOWN_PROFILE) -> dict[str, Any]:
    """Return what `autopart inspect --json` prints. Times are in seconds and sizes in bytes."""
    prediction = plan.prediction
    stages = [
        {
            "device": stage.device,
            **msgspec.structs.asdict(predicted),
            "recompute": stage.recompute,
            "recomputed_blocks": list(stage.recomputed_blocks),
            "recomputed_ops": [
                {"module": op.module, "position": op.position} for op in stage.recomputed_ops
            ],
        }
        for stage, predicted in zip(plan.stages, prediction.stages, strict=True)
    ]
    devices, homes = [], stages_on(plan)
    for rank, device in enumerate(plan.cluster.devices):
        replica, pp_rank, tp_rank = plan.mesh.coordinates(rank)
        predicted = prediction.devices[pp_rank]
        devices.append(
            {
                "replica": replica,
                "tp_rank": tp_rank,
                "stages": homes[pp_rank],
                **msgspec.structs.asdict(predicted),
                "peak_memory": predicted.peak_memory,
                "memory_limit": device.memory,
                "memory_reserve": device.reserve,
            }
        )
    return {
        "model": plan.model,
        "costs": plan.origin,
        "tokens_per_second": plan.tokens_per_second,
        "rows_per_second": plan.rows_per_second,
        "mfu": plan.mfu,
        "tokens": plan.tokens or None,
        "hours": plan.hours,
        "step_time": prediction.step_time,
        "update_time": prediction.update_time,
        "lower_bound": prediction.lower_bound,
        "gap": prediction.step_time / prediction.lower_bound - 1,
        "balance": prediction.balance,
        "utilization": prediction.utilization,
        "fits": plan.fits,
        "baselines": dict.fromkeys(_BASELINES) | prediction.baselines,
        "baseline_update_times": prediction.baseline_updates,
        "alternatives": [msgspec.structs.asdict(each) for each in prediction.alternatives],
        "shares": prediction.shares,
        "bottleneck": prediction.bottleneck,
        "advice": advice.sentence(plan, profile),
        "suggestions": [
            {"change": each.change, "command": each.command(profile), "gain": each.gain}
            for each in prediction.suggestions
        ],
        "target": plan.target or None,
        "schedule": plan.schedule.name,
        "rows": plan.rows,
        "microbatches": plan.schedule.microbatches * plan.replicas,
        "replicas": plan.replicas,
        "shard": plan.shard,
        "tensor_parallel": plan.tensor_parallel,
        "split_vocabulary": plan.split_vocabulary,
        "staleness": plan.staleness,
        "stale_rule": plan.stale_rule or None,
        "sizes": plan.sizes,
        "dtype": plan.dtype,
        "autocast": plan.autocast or None,
        "compiled": plan.compiled,
        "coupled": list(plan.coupled),
        "notes": list(plan.notes),
        "stages": stages,
        "devices": devices,
        "transfers": msgspec.to_builtins(plan.simulated_transfers),
        **(generation.figures(plan, plan.generation) if plan.generation else {}),
    }
