"""Putting the ranks' elements of a tensor together, one tensor at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autopart.ops.dtypes import dtype_name, dtype_named
from autopart.runtime.comm.collectives import gather
from autopart.runtime.comm.transport import as_bytes
from autopart.runtime.loading.slices import local_of
from autopart.runtime.rank_state import RankState


class Held(NamedTuple):
    """A tensor that goes with one of the model's, as its gradient or an optimizer's state does."""

    value: int
    tensor: Tensor
    is_elementwise: bool = True  # and so divided as that one is. Otherwise every holder has it all.


def for_writing(pipe: RankState, held: Mapping[str, Held]) -> Iterator[tuple[str, Tensor]]:
    """Yield each whole tensor on one rank. Every rank must go through to the end."""
    slices, rank = pipe.slices, pipe.rank
    divided = {
        key: each
        for key, each in held.items()
        if each.is_elementwise and not slices.is_whole(each.value)
    }
    for key, (value, tensor, _) in held.items():
        if key not in divided and rank == pipe.plan.mesh.rank(0, slices.pp_ranks[value][0]):
            yield key, local_of(tensor)
    for index, found in enumerate(on_every_rank(pipe, divided) if pipe.plan.layout_flags else ()):
        if index % pipe.transport.size == rank:  # so that all write at once
            yield found


def on_every_rank(pipe: RankState, held: Mapping[str, Held]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that any rank has elements of, whole."""
    own = {key: (each.value, dtype_name(each.tensor.dtype)) for key, each in held.items()}
    everyone = {key: each for found in gather(pipe.transport, own) for key, each in found.items()}
    for key, (value, dtype) in sorted(everyone.items(), key=lambda item: (item[1][0], item[0])):
        shape = pipe.bundle.interface.state[value].shape
        whole = torch.zeros(shape, dtype=dtype_named(dtype), device=pipe.device)
        part = local_of(held[key].tensor).detach().to_dense() if key in held else None
        if part is not None and value in pipe.owned:
            pipe.slices.place(value, pipe.rank, part, whole)
        pipe.transport.all_reduce(as_bytes(whole))
        if part is not None:  # so that a copy which differs from the first one shows
            pipe.slices.place(value, pipe.rank, part, whole)
        yield key, whole
