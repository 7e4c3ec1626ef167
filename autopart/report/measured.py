"""Measured beside predicted, as plain data."""

from typing import Any

import msgspec

from autopart.ir.measurement import Measurement


def figures(measured: Measurement) -> dict[str, Any]:
    """Return what `autopart bench --json` prints. Times are in seconds and sizes in bytes."""
    plan, prediction = measured.plan, measured.plan.prediction
    stages = [
        {
            "device": stage.device,
            "predicted_forward": predicted.forward,
            "measured_forward": forward,
            "predicted_backward": predicted.backward + predicted.recomputation,
            "measured_backward": backward,
        }
        for stage, predicted, (forward, backward) in zip(
            plan.stages, prediction.stages, measured.stage_times(), strict=True
        )
    ]
    closing = [*map(sum, prediction.period.closing)] if prediction.period else [0.0] * plan.pp_size
    devices = [
        {
            "predicted_idle_time": prediction.step_time - predicted.busy + closing[pp_rank],
            "measured_idle_time": measured.idle_time(number),
            "predicted_peak_memory": predicted.peak_in_bench,
            "measured_peak_memory": rank.peak_memory,
            "reserved_memory": rank.reserved_memory,
        }
        for number, rank in enumerate(measured.ranks)
        for pp_rank in [plan.mesh.coordinates(number).pp_rank]
        for predicted in [prediction.devices[pp_rank]]
    ]
    links, cluster = measured.links, plan.cluster
    pairs = {
        f"host {host}": (cluster.devices[sum(links.hosts[:host])].link, link)
        for host, link in enumerate(links.within)
        if link not in links.within[:host]
    } | {"network": (cluster.network or cluster.devices[0].link, links.network)}
    return {
        "model": plan.model,
        "costs": plan.origin,
        "setting": measured.setting,
        "predicted_step_time": prediction.step_time,
        "measured_step_time": measured.step_time,
        "predicted_tokens_per_second": plan.tokens_per_second,
        "measured_tokens_per_second": plan.tokens_per_second
        and plan.tokens_per_second
        * plan.iteration_time
        / (measured.step_time + measured.update_time),
        "generates": plan.generation is not None,
        "staleness": plan.staleness,
        "step_times": measured.step_times,
        "slowdown": measured.slowdown,
        "update_time": measured.update_time,
        "predicted_update_time": prediction.update_time,
        "stages": [] if plan.generation else stages,
        "devices": devices,
        "links": [
            {"name": name, "predicted": _fields(planned), "measured": _fields(found)}
            for name, (planned, found) in pairs.items()
            if found
        ],
        "notes": list(measured.notes),
    }


def _fields(record: msgspec.Struct) -> dict[str, Any]:
    return msgspec.structs.asdict(record)
