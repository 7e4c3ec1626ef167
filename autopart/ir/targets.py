"""What may run a plan in place of autopart's runtime, and what each of those can express."""

from typing import Literal, NamedTuple

from autopart.errors import AutopartError, suggestion


class Target(NamedTuple):
    name: str
    title: str
    # "searched" stands for any order and placement. With none, one device works at a time.
    schedules: tuple[str, ...]
    splits_backward: bool = False
    cuts: Literal["anywhere", "between layers", "between modules"] = "anywhere"
    recomputes: Literal["anything", "first layers", "all layers", "nothing"] = "anything"
    replicas: Literal["anywhere", "on one host", "none"] = "anywhere"
    ties_weights: bool = True
    runs_inference: bool = False
    needs_full_1f1b: bool = False  # at least a microbatch for each device

    # What its way of running costs.
    relays: bool = False  # stages talk to their neighbours only
    relays_inputs: bool = False
    keeps_buffers: bool = False  # a receive buffer for every microbatch of a step
    waits_for_transfers: bool = False
    gathers_outputs: bool = False
    chunks_loss: bool = False  # a training step never makes a large vocabulary's whole logits

    @property
    def loops(self) -> bool:
        """Say whether a device may hold several stages."""
        return "interleaved" in self.schedules


_CLASSIC = ("1f1b", "gpipe", "interleaved")

OWN_RUNTIME = Target(
    "", "autopart", (*_CLASSIC, "searched"), True, runs_inference=True, chunks_loss=True
)
ONE_PROCESS = Target(
    "parallelize",
    "autopart.parallelize",
    ("gpipe",),
    replicas="none",
    runs_inference=True,
    waits_for_transfers=True,
    gathers_outputs=True,
)
EXPORTS = {
    target.name: target
    for target in (
        Target(
            "torch-pipelining",
            "torch.distributed.pipelining",
            (*_CLASSIC, "searched"),
            relays=True,
            keeps_buffers=True,
        ),
        Target(
            "deepspeed",
            "DeepSpeed",
            ("1f1b",),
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
        ),
        Target(
            "megatron",
            "Megatron",
            ("1f1b", "interleaved"),
            cuts="between layers",
            recomputes="first layers",
            relays=True,
        ),
        Target(
            "torchtitan",
            "torchtitan",
            _CLASSIC,
            cuts="between layers",
            recomputes="all layers",
            replicas="on one host",
            ties_weights=False,
            needs_full_1f1b=True,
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
