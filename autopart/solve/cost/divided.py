"""A profile as a rank has it under some layout, and what rules a layout out."""

from msgspec.structs import replace

from autopart.errors import AutopartError
from autopart.ir.cluster import Cluster
from autopart.ir.divisions import Divisions, TensorSplit, VocabularySplit
from autopart.ir.plan import UncheckedPlan
from autopart.ir.profile import Profile
from autopart.solve.cost.tensor_parallel import with_tensor_parallelism
from autopart.solve.cost.vocabulary import with_vocabulary_slices

_FOR_LOGITS = 0.02  # of a device's memory. The loss makes about three more tensors like them.
_OLD = "the profile is from before autopart could do that. Profile the model again"


def why_not_tensor_parallel(divisions: Divisions | None, degree: int) -> str:
    split = divisions.tensors if divisions else _OLD
    if not isinstance(split, TensorSplit):
        return split
    if not (wrong := [size for size in split.sizes if size % degree]):
        return ""
    size, most = min(wrong), split.largest_degree
    degrees = [str(each) for each in range(2, min(most, 64) + 1) if most % each == 0]
    remedy = f"These degrees do: {', '.join(degrees)}" if degrees else "No degree does"
    return (
        f"it does not divide the {size} heads or features in {split.sizes[size] or 'the model'}. "
        f"{remedy}"
    )


def why_not_split_vocabulary(divisions: Divisions | None, count: int) -> str:
    split = divisions.vocabulary if divisions else _OLD
    if not isinstance(split, VocabularySplit):
        return split
    return f"it has only {split.words} words for {count} devices" if split.words < count else ""


def check_divisions(divisions: Divisions | None, degree: object, slices: object) -> None:
    """Raise if a model rules out what is asked for. "auto" asks for nothing."""
    if (
        isinstance(degree, int)
        and degree > 1
        and (why := why_not_tensor_parallel(divisions, degree))
    ):
        raise AutopartError(f"--tensor-parallel {degree} does not suit this model: {why}.")
    if isinstance(slices, int) and slices and (why := why_not_split_vocabulary(divisions, slices)):
        raise AutopartError(f"--split-vocabulary does not suit this model: {why}.")


def divided(profile: Profile, cluster: Cluster, tp_size: int, slices: int = 0) -> Profile:
    """Return a profile under tensor parallelism, and with its vocabulary in so many `slices`."""
    check_divisions(profile.divisions, tp_size, slices)
    return with_vocabulary_slices(with_tensor_parallelism(profile, tp_size, cluster), slices)


def is_faster_unchunked(profile: Profile, cluster: Cluster) -> bool:
    """Say whether whole logits spare time, and take too little memory to change a plan."""
    nodes = [profile.nodes[index] for loss in profile.chunked_losses for index in loss.nodes]
    chunked = [
        each for loss in profile.chunked_losses for each in (loss.cost, loss.elementwise_cost)
    ]
    whole, in_chunks = (
        sum(sum(profile.costs[number].seconds) for number in numbers)
        for numbers in ([node.cost for node in nodes], chunked)
    )
    logits = max((profile.activations[v].bytes for n in nodes for v in n.outputs), default=0)
    room = _FOR_LOGITS * min(device.usable_memory for device in cluster.devices)
    return whole <= in_chunks and logits < room


def with_whole_logits(profile: Profile) -> Profile:
    return replace(profile, chunked_losses=(), whole_logits=True)


def as_divided(profile: Profile, plan: UncheckedPlan) -> Profile:
    slices = plan.pp_size if plan.split_vocabulary else 0
    profile = with_whole_logits(profile) if plan.whole_logits else profile
    return divided(profile, plan.cluster, plan.tensor_parallel, slices)
