"""Solving within another trainer's limits."""

import random

import pytest
from msgspec.structs import replace

from autopart import solve
from autopart.errors import AutopartError, DoesNotFitError
from autopart.ir.targets import EXPORTS, OWN_RUNTIME, TARGETS
from autopart.solve.explain.resimulation import candidate_of, under
from autopart.solve.targets.limits import broken_limit
from tests.support.profiles import MIB, chain_profile, cluster


def planned(profile, devices, target, memory=2**36, **options):
    profile = replace(profile, task="causal-lm")
    return solve.plan(
        profile, cluster(devices, memory), solve.PlanOptions(target=target, **options)
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {""}))
def test_a_plan_for_a_target_keeps_to_its_limits_and_its_memory(name, seed):
    draw, target = random.Random(seed), TARGETS[name]
    devices, is_tied = draw.randint(2, 4), seed % 2 and target.ties_weights
    profile = replace(
        chain_profile(draw.randint(8, 12), seed, skips=seed % 3, tied=is_tied), task="causal-lm"
    )
    options = {"microbatches": draw.choice([1, 5, 2 * devices])} if target.schedules else {}
    plan = planned(profile, devices, name, **options)
    for share in (1.0, 0.9):
        memory = int(share * max(device.peak_memory for device in plan.prediction.devices))
        try:
            plan = planned(profile, devices, name, memory, **options)
        except DoesNotFitError:
            continue
    candidate = candidate_of(plan, profile)
    assert (plan.target, broken_limit(target, candidate), candidate.shortfall) == (name, "", 0)
    assert candidate.step_time == pytest.approx(plan.prediction.step_time, rel=0.01)
    assert plan.edges == list(under(OWN_RUNTIME, candidate).pipeline.edges)


def test_a_value_that_skips_a_stage_is_charged_for_on_each_hop():
    profile = chain_profile(3, ops=1)
    last = replace(profile.nodes[2], inputs=(0, *profile.nodes[2].inputs))
    profile = replace(profile, nodes=(*profile.nodes[:2], last), input_bytes=100)
    direct = candidate_of(planned(profile, 3, "", schedule="1f1b"), profile)

    def sizes(candidate):
        return {ends: edge.bytes for ends, edge in candidate.pipeline.edges.items()}

    assert sizes(direct)[0, 2] == MIB
    assert sizes(under(EXPORTS["deepspeed"], direct)) == {
        (0, 1): MIB + 100,
        (1, 2): 2 * MIB + 100,
        (1, 0): MIB,
        (2, 1): 2 * MIB,
    }


def test_torch_pipelining_holds_a_receive_buffer_for_every_microbatch():
    def peak(target, microbatches):
        plan = planned(chain_profile(2), 2, target, microbatches=microbatches, schedule="1f1b")
        return plan.prediction.devices[1].peak_memory

    assert peak("", 20) == peak("", 4)
    assert peak("torch-pipelining", 20) - peak("torch-pipelining", 4) == 16 * MIB


@pytest.mark.parametrize(("name", "expected"), [("megatron", [1, 1]), ("torchtitan", [4, 4])])
def test_recomputation_is_the_least_that_the_target_can_say(name, expected):
    options = {"schedule": "1f1b", "cut_before": "blocks.4", "optimizer": "sgd"}
    free = planned(chain_profile(8), 2, name, **options)
    plan = planned(chain_profile(8), 2, name, free.prediction.devices[0].peak_memory - 1, **options)
    assert [len(stage.recomputed_blocks) for stage in plan.stages] == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("deepsped", {}, "Did you mean 'deepspeed'"),
        ("deepspeed", {"schedule": "gpipe"}, "--schedule gpipe is beyond what DeepSpeed"),
        ("deepspeed", {"cut_before": ["blocks.1", "blocks.2"]}, "gives each device one"),
        ("megatron", {"inference": True}, "--inference is beyond"),
        ("megatron", {"cut_before": "blocks.1.op1"}, "Megatron cuts between layers"),
        ("megatron", {"schedule": "interleaved", "microbatches": 3}, "multiple of 2"),
        ("megatron", {"replicas": 2, "cut_before": "blocks.2"}, "on a single device"),
        ("torchtitan", {"schedule": "gpipe", "cut_before": "blocks.[123]"}, "another order"),
        ("device-map", {"microbatches": 4}, "--microbatches is beyond"),
        ("device-map", {"replicas": 2}, "--replicas is beyond"),
    ],
)
def test_options_that_a_target_rules_out_are_named(name, options, message):
    with pytest.raises(AutopartError, match=message):
        planned(chain_profile(4), 2, name, **options)


def test_torchtitans_1f1b_needs_a_microbatch_for_each_device():
    with pytest.raises(AutopartError, match="at least 4 microbatches"):
        planned(chain_profile(4), 4, "torchtitan", microbatches=2)


def test_a_number_of_replicas_that_the_target_rules_out_is_passed_over():
    assert (
        planned(chain_profile(4), 2, "deepspeed", replicas="auto", cut_before="blocks.2").replicas
        == 1
    )
