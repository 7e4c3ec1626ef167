"""How much memory one microbatch takes as it passes through a stage."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from autopart.ir.profile import Node, Profile


@dataclasses.dataclass(frozen=True)
class ActivationMemory:
    """Bytes, not counting the stage's inputs. Each peak is on top of what was held before it."""

    saved: int = 0  # from forward until backward
    forward_peak: int = 0
    backward_peak: int = 0
    input_gradient_peak: int = 0
    deferred: int = 0  # from the input gradient until the weight gradient
    weight_gradient_peak: int = 0


def activation_memory(
    profile: Profile,
    nodes: Sequence[Node],
    outputs: Collection[int],
    recomputed: Sequence[int | None],
    training: bool,
    widened: Mapping[int, int] | None = None,
) -> ActivationMemory:
    """Follow each tensor's life through a stage's nodes, forward and then backward.

    `recomputed` gives for each node the block that it is recomputed with, if any. `widened` has the
    bytes of each 16-bit weight's gradient that autograd casts to float32.
    """
    owner: dict[int, int] = {}  # the value whose storage each of the stage's own values uses
    for node in nodes:
        for value in node.outputs:
            base = profile.activations[value].view_of
            if base is None or base in owner:
                owner[value] = value if base is None else owner[base]
    size = {value: profile.activations[value].bytes for value in owner}
    blocks = list(zip(nodes, recomputed, strict=True))
    made_in = {value: block for node, block in blocks for value in node.outputs}

    # What is kept for backward, and the first node that needs it, which is the last to let it go.
    kept_by: dict[int, int] = {}
    rebuilt_by: dict[int, int] = {}
    for at, (node, block) in enumerate(blocks if training else ()):
        needed = node.saves if block is None else node.inputs
        for storage in (owner[v] for v in needed if v in owner):
            if block is None or made_in[storage] != block:
                kept_by.setdefault(storage, at)
        for storage in (owner[v] for v in node.saves if v in owner):
            if block is not None and made_in[storage] == block:
                rebuilt_by.setdefault(storage, at)

    used = ((v, at) for at, node in enumerate(nodes) for v in (*node.outputs, *node.inputs))
    last_use = {owner[value]: at for value, at in used if value in owner}
    last_use |= {owner[value]: len(nodes) for value in outputs if value in owner}
    freed = [0] * (len(nodes) + 1)
    for storage, at in last_use.items():
        freed[at] += 0 if storage in kept_by else size[storage]
    held = [0] * len(nodes)  # released when that node's backward is done
    for storage, at in [*kept_by.items(), *rebuilt_by.items()]:
        held[at] += size[storage]

    level = forward_peak = 0
    saved = sum(size[storage] for storage in kept_by)
    rebuilt: dict[int | None, int] = dict.fromkeys(recomputed, 0)
    for storage, at in rebuilt_by.items():
        rebuilt[recomputed[at]] += size[storage]
    for at, node in enumerate(nodes):
        cost = profile.costs[node.cost]
        level += sum(size[value] for value in node.outputs if owner.get(value) == value)
        forward_peak = max(forward_peak, level + cost.forward_temporary + cost.saved_bytes)
        level -= freed[at]
        held[at] += cost.saved_bytes
        if training and recomputed[at] is None:
            level += cost.saved_bytes
            saved += cost.saved_bytes
        else:
            rebuilt[recomputed[at]] += cost.saved_bytes
    if not training:
        return ActivationMemory(forward_peak=forward_peak)

    level = backward_peak = input_gradient_peak = deferred = weight_gradient_peak = 0
    gradients: dict[int, int] = {}
    deferred_inputs: set[int] = set()
    for at in reversed(range(len(nodes))):
        node, cost = nodes[at], profile.costs[nodes[at].cost]
        if recomputed[at] is not None:
            level += rebuilt.pop(recomputed[at], 0)
        incoming = sum(gradients.pop(value, 0) for value in node.outputs)
        is_view = all(profile.activations[value].view_of is not None for value in node.outputs)
        level -= incoming if is_view else 0
        added = 0
        if widened and not cost.deferrable:  # the others add straight into the float32 sum
            added = sum(widened.get(value, 0) for value in node.inputs)
        for value in node.inputs:
            if value in profile.activations and profile.activations[value].needs_grad:
                if value in gradients:  # it exists until it has been added to the first
                    added += gradients[value]
                else:
                    gradients[value] = profile.activations[value].bytes
                    level += gradients[value]
        backward_peak = max(backward_peak, level + added + cost.backward_temporary)
        temporary = 0 if cost.deferrable else cost.backward_temporary
        input_gradient_peak = max(input_gradient_peak, level + added + deferred + temporary)
        level -= held[at] + (0 if is_view else incoming)
        if cost.deferrable:
            inputs = {owner.get(v, v) for v in node.saves if v in profile.activations}
            inputs -= deferred_inputs
            deferred_inputs |= inputs
            deferred += sum(profile.activations[value].bytes for value in (*inputs, *node.outputs))
            weight_gradient_peak = max(weight_gradient_peak, cost.backward_temporary)
    return ActivationMemory(
        saved, forward_peak, backward_peak, input_gradient_peak, deferred, weight_gradient_peak
    )


def memory_by_op(
    profile: Profile, nodes: Sequence[Node], training: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return roughly what each node saves for backward, and what it needs while it runs.

    `activation_memory` depends on both ends of a stage, and takes a pass over it. The DP and the
    tuning of cuts weigh millions of stages, so they need figures that add up. These only steer.
    """
    activations = profile.activations

    def storage(value: int) -> int:
        while (base := activations[value].view_of) is not None and base in activations:
            value = base
        return value

    saved, working = np.zeros(len(nodes)), np.zeros(len(nodes))
    counted: set[int] = set()
    for at, node in enumerate(nodes):
        cost = profile.costs[node.cost]
        if training:
            storages = {storage(value) for value in node.saves if value in activations} - counted
            counted |= storages
            saved[at] = cost.saved_bytes + sum(activations[value].bytes for value in storages)
        touched = (v for v in (*node.inputs, *node.outputs) if v in activations)
        temporary = max(cost.forward_temporary, cost.backward_temporary if training else 0)
        working[at] = temporary + sum(activations[value].bytes for value in touched)
    return saved, working
