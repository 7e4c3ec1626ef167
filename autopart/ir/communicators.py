"""The communicators that a plan needs. The runtime makes them, and the solver charges for them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

SMALL_GRADIENT = 2**22  # bytes. A larger one is summed where it lies, and others in buckets.
BUCKET_BYTES = 2**24


class Communicators(NamedTuple):
    """A job's process groups, in the order in which they are made. One more spans all ranks."""

    channels: list[tuple[int, int]]  # (sender, receiver); both ways of a pair share a communicator
    groups: list[tuple[int, ...]]  # that sum gradients


def communicators(
    placement: Sequence[int],
    edges: Iterable[tuple[int, int]],
    holders: Iterable[tuple[int, ...]],
    replicas: int,
) -> Communicators:
    """Return the communicators of a placement, with devices numbered within one replica.

    `edges` are the stages between which values or gradients flow, and `holders` has for each
    trained parameter its devices, in ascending order. A group spans its devices in all replicas.
    """
    pairs = {(placement[source], placement[target]) for source, target in edges}
    return Communicators(
        sorted((sender, receiver) for sender, receiver in pairs if sender != receiver),
        sorted(group for group in set(holders) if len(group) * replicas > 1),
    )
