"""A model as Megatron and torchtitan see it: an embedding, one stack of layers, and a head."""

from collections.abc import Sequence

from autopart.errors import AutopartError
from autopart.ir.targets import Target
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.costed_pipeline import StageSpec

_OTHER_TARGETS = "torch-pipelining and deepspeed take any model."


def check_task(target: Target, task: str) -> None:
    if target.cuts == "between layers" and task not in ("", "causal-lm"):
        raise AutopartError(
            f"{target.title} splits decoder-only language models, and this one's task is {task}. "
            + _OTHER_TARGETS
        )


def check_stack(target: Target, chain: Chain, blocks: list[int]) -> None:
    """Raise if the target could express no plan at all for this model."""
    profile = chain.profile
    check_task(target, profile.task)
    paths = [profile.calls[block].path for block in blocks]
    stack = paths[0].rpartition(".")[0] if paths else ""
    if not paths or paths != [f"{stack}.{number}".lstrip(".") for number in range(len(paths))]:
        raise AutopartError(
            f"{target.title} needs one numbered stack of layers, each called once, which this "
            f"model does not have. {_OTHER_TARGETS}"
        )
    start, stop = chain.spans[blocks[0]].start, chain.spans[blocks[-1]].stop
    if not profile.task and not (any(chain.weights_at[:start]) and any(chain.weights_at[stop:])):
        raise AutopartError(
            f"{target.title} needs an embedding before the layers and a head after them, which "
            f"this model does not have. {_OTHER_TARGETS}"
        )
    if not target.ties_weights and (tied := tied_head(chain, blocks)):
        raise AutopartError(
            f"{target.title} cannot tie weights in a pipeline, and this head shares {tied}. "
            "Set tie_word_embeddings to false in its config, or use megatron. " + _OTHER_TARGETS
        )


def layers_by_stage(chain: Chain, blocks: list[int], specs: Sequence[StageSpec]) -> list[list[int]]:
    starts = [chain.spans[block].start for block in blocks]
    return [[n for n, at in enumerate(starts) if spec.start <= at < spec.stop] for spec in specs]


def tied_head(chain: Chain, blocks: list[int]) -> str:
    """Return the name of a parameter that is used both before the layers and after them."""
    start, stop = chain.spans[blocks[0]].start, chain.spans[blocks[-1]].stop
    for value, users in chain.weight_users.items():
        weight = chain.profile.weights[value]
        if weight.is_parameter and min(users) < start and max(users) >= stop:
            return weight.name
    return ""
