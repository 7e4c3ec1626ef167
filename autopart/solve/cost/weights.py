"""The memory that a parameter takes for as long as training lasts."""

import math

from autopart.ir.plan import Optimizer
from autopart.ir.profile import Weight
from autopart.ir.targets import EXPORTS, ONE_PROCESS, OWN_RUNTIME, Target

KINDS = ("parameters", "gradients", "optimizer", "master copies")


def sums_in_float32(target: Target) -> bool:
    """Say whether it keeps a 16-bit weight's gradient in float32."""
    return target in (OWN_RUNTIME, ONE_PROCESS, EXPORTS["megatron"])


def weight_memory(
    weight: Weight, optimizer: Optimizer | None, float32_gradients: bool = False
) -> tuple[int, int, int, int]:
    """Return bytes for each of `KINDS`. With no optimizer the work is inference."""
    if optimizer is None or not weight.trainable:
        return weight.bytes, 0, 0, 0
    elements = math.prod(weight.shape)
    if optimizer == "adafactor" and len(weight.shape) > 1:
        state = math.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
    else:
        state = {"sgd": 0, "adafactor": elements, "adamw": 2 * elements}[optimizer]
    master = 4 * elements if weight.bytes < 4 * elements else 0
    gradient = master if master and float32_gradients else weight.bytes
    return weight.bytes, gradient, state * _state_size(weight), master


def update_temporary(weight: Weight, optimizer: Optimizer | None) -> int:
    """Return the scratch memory of an optimizer whose batches are no larger than this weight."""
    if optimizer in (None, "sgd") or not weight.trainable:
        return 0
    return 2 * math.prod(weight.shape) * _state_size(weight)


def _state_size(weight: Weight) -> int:
    return max(4, weight.bytes // max(math.prod(weight.shape), 1))
