"""A profile as it would be under `--lora`, for the advice when nothing fits."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from autopart.ir.profile import Profile, Weight

ADVISED_RANK = 16


def may_take_adapters(weights: Mapping[int, Weight], task: str) -> bool:
    """Say whether this is a Transformers model that is trained whole."""
    is_whole = all(each.trainable for each in weights.values() if each.is_parameter)
    return task not in ("", "other") and is_whole and bool(_adapters(weights))


def _adapters(weights: Mapping[int, Weight]) -> dict[int, Weight]:
    """Return both factors as one weight in float32, for each matrix of a numbered block."""
    return {
        value: Weight(
            f"{each.name}.lora", shape := (ADVISED_RANK, sum(each.shape)), 4 * shape[0] * shape[1]
        )
        for value, each in weights.items()
        if each.is_parameter and len(each.shape) == 2 and re.search(r"\.\d+\.", each.name)
    }


def adapted_weights(weights: Mapping[int, Weight]) -> dict[int, Weight]:
    """Freeze them all. The adapter of the value `v` is `~v`, which no other value is."""
    frozen = {value: replace(each, trainable=False) for value, each in weights.items()}
    return frozen | {~value: each for value, each in _adapters(weights).items()}


def adapted_profile(profile: Profile) -> Profile:
    """The activations stay as they are, since an adapter keeps its layer's input too."""
    weights = adapted_weights(profile.weights)
    nodes = tuple(
        replace(node, inputs=(*node.inputs, *(~v for v in node.inputs if ~v in weights)))
        for node in profile.nodes
    )
    return replace(profile, weights=weights, nodes=nodes)
