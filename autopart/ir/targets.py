"""What may run a plan in place of autopart's runtime, and what each of those can express."""

from typing import Literal, NamedTuple

from autopart.errors import AutopartError, suggestion
from autopart.ir.mesh import SHARDS, Shard
from autopart.ir.named_schedules import GPIPE, INTERLEAVED, NAMED_SCHEDULES, ONE_F_ONE_B, SEARCHED


class Target(NamedTuple):
    name: str  # as `--for` takes it
    title: str
    # `SEARCHED` stands for any order and placement. With none, one device works at a time.
    schedules: tuple[str, ...]
    splits_backward: bool = False
    cuts: Literal["anywhere", "between layers", "between modules"] = "anywhere"
    recomputes: Literal["anything", "first layers", "all layers", "nothing"] = "anything"
    replicas: Literal["anywhere", "on one host", "none"] = "anywhere"
    ties_weights: bool = True
    runs_inference: bool = False
    gathers_rows: bool = False  # can run a last stage once for all microbatches
    needs_full_1f1b: bool = False  # at least a microbatch for each device
    shards: tuple[Shard, ...] = ("none",)
    splits_tensors: bool = False
    splits_vocabulary: bool = False  # over the pipeline's devices

    # What its way of running costs.
    relays: bool = False  # stages talk to their neighbours only
    relays_inputs: bool = False
    keeps_buffers: bool = False  # a receive buffer for every microbatch of a step
    waits_for_transfers: bool = False
    gathers_outputs: bool = False
    sums_in_float32: bool = False  # the gradient of a 16-bit weight
    in_one_process: bool = False  # and so without communicators
    chunks_loss: bool = False  # a training step never makes a large vocabulary's whole logits

    @property
    def has_virtual_stages(self) -> bool:
        """Whether a device may hold several stages."""
        return INTERLEAVED in self.schedules


OWN_RUNTIME = Target(
    "",
    "autopart",
    (*NAMED_SCHEDULES, SEARCHED),
    splits_backward=True,
    runs_inference=True,
    sums_in_float32=True,
    chunks_loss=True,
    shards=SHARDS,
    splits_tensors=True,
    splits_vocabulary=True,
    gathers_rows=True,
)
ONE_PROCESS = Target(
    "parallelize",
    "autopart.parallelize",
    (GPIPE,),
    replicas="none",
    runs_inference=True,
    waits_for_transfers=True,
    gathers_outputs=True,
    gathers_rows=True,
    sums_in_float32=True,
    in_one_process=True,
)
EXPORTS = {
    target.name: target
    for target in (
        Target(
            "torch-pipelining",
            "torch.distributed.pipelining",
            (ONE_F_ONE_B, GPIPE, INTERLEAVED, SEARCHED),
            relays=True,
            keeps_buffers=True,
        ),
        Target(
            "deepspeed",
            "DeepSpeed",
            (ONE_F_ONE_B,),
            relays=True,
            relays_inputs=True,
            waits_for_transfers=True,
        ),
        Target(
            "device-map",
            "a device map",
            (),
            cuts="between modules",
            recomputes="nothing",
            replicas="none",
            runs_inference=True,
            in_one_process=True,
        ),
        Target(
            "megatron",
            "Megatron",
            (ONE_F_ONE_B, INTERLEAVED),
            cuts="between layers",
            recomputes="first layers",
            shards=("none", "optimizer"),
            splits_tensors=True,
            relays=True,
            sums_in_float32=True,
        ),
        Target(
            "torchtitan",
            "torchtitan",
            (ONE_F_ONE_B, GPIPE, INTERLEAVED),
            cuts="between layers",
            recomputes="all layers",
            replicas="on one host",
            ties_weights=False,
            needs_full_1f1b=True,
            shards=("none", "full"),
            splits_tensors=True,
            relays=True,
            keeps_buffers=True,
        ),
    )
}
TARGETS = EXPORTS | {target.name: target for target in (OWN_RUNTIME, ONE_PROCESS)}


def target_named(name: str, among: dict[str, Target] = TARGETS) -> Target:
    key = str(name).lower().replace("_", "-")
    if key not in among:
        raise AutopartError(
            f"There is no target {name!r}.{suggestion(key, EXPORTS)} Known: {', '.join(EXPORTS)}."
        )
    return among[key]
