"""One group's keys, values and masks on one rank.

The sequences fill the first rows. Their tokens are aligned on the right, as in a batch that is
padded on the left, so all write their next token into the same column. A new prompt ends at that
column too. When the columns run out, those in use are moved back to the start.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from autopart.ir.generation import TOTAL, CacheLayout
from autopart.ir.sizes import SEQ


@dataclasses.dataclass(frozen=True)
class Work:
    """One pass of one group, with all that a rank needs to know to do its part."""

    group: int
    most_rows: int
    capacities: dict[str, int]  # the columns to have room for, by the name of their size
    moves: list[tuple[int, int, bool]]  # before the pass: to, from, and whether to another prompt's
    is_prefill: bool
    rows: range
    lengths: dict[str, int]  # the columns that this pass writes or reads, as `capacities`
    inputs: dict[str, list[list[int]] | Tensor]  # decode's mask has only its new column


class GroupCache:
    """Each tensor is made when prefill first gives one, with its dtype and on its device."""

    def __init__(self, layout: CacheLayout, work: Work) -> None:
        self.room = work.most_rows, work.capacities
        self._mask = f"{layout.prefix}attention_mask"
        masks = {"attention_mask": SEQ} | {self._mask: TOTAL}
        self._lengths = {each.name: each.length for each in layout.tensors} | masks
        self._fixed = {each.name for each in layout.tensors if each.columns}
        self._tensors: dict[str, Tensor] = {}  # as [row, head, column, feature], the masks too
        self._masks = set(masks)
        self._ends = dict.fromkeys(work.capacities.keys() - {SEQ}, 0)

    def __contains__(self, name: str) -> bool:
        return name in self._lengths

    def prepare(self, work: Work, inputs: Mapping[str, Tensor]) -> None:
        """Make room for a pass, and take in its masks."""
        self._move_rows(work.moves)
        for length, end in self._ends.items():
            needed = work.lengths[length]
            if not work.is_prefill:
                if end == work.capacities[length]:
                    self._move_columns(length, work.rows.stop, needed - 1, needed - 1)
                self._ends[length] += 1
            elif work.rows.start == 0:
                self._ends[length] = needed
            elif end < needed:
                self._move_columns(length, work.rows.start, end, needed)
        for name in self._masks & inputs.keys():
            if work.is_prefill:
                self.store(work, name, inputs[name][:, None, :, None])
            else:
                self.view(work, name)[:, -1:] = inputs[name]

    def _move_rows(self, moves: list[tuple[int, int, bool]]) -> None:
        # The beams of one prompt have the same keys of its encoder.
        of_source = [move for move in moves if move[2]]
        indices: dict[tuple[bool, torch.device], Tensor] = {}
        for name, tensor in self._tensors.items() if moves else ():
            end = self._ends.get(self._lengths[name])
            if own := of_source if end is None else moves:
                key = end is None, tensor.device
                if key not in indices:
                    indices[key] = torch.tensor(own, device=tensor.device).T
                targets, sources, _ = indices[key]
                tensor[targets, :, :end] = tensor[sources, :, :end]

    def _move_columns(self, length: str, rows: int, count: int, new_end: int) -> None:
        """Move the last `count` columns in use, so that they end at another."""
        end, self._ends[length] = self._ends[length], new_end
        for name, tensor in self._tensors.items():
            if self._lengths[name] == length:
                moved = tensor[:rows, :, end - count : end].clone()
                tensor[:rows, :, new_end - count : new_end] = moved
                tensor[:rows, :, : new_end - count] = 0

    def store(self, work: Work, name: str, made: Tensor) -> None:
        """Put what prefill has made in the rows of its prompts."""
        length, (_, heads, columns, features) = self._lengths[name], made.shape
        if name not in self._tensors:
            room = columns if name in self._fixed else work.capacities[length]
            self._tensors[name] = made.new_empty(work.most_rows, heads, room, features)
        # A masked column is still multiplied by zero, so it must not hold another text's infinity.
        own = self._tensors[name][work.rows.start : work.rows.stop].zero_()
        if length == SEQ:
            own[:, :, :columns] = made
        else:
            end, count = self._ends[length], work.lengths[length]
            own[:, :, end - count : end] = made[:, :, columns - count :]

    def view(self, work: Work, name: str) -> Tensor:
        """Return the part of a tensor that decode reads."""
        length, tensor = self._lengths[name], self._tensors[name]
        count = tensor.shape[2] if name in self._fixed else work.lengths[length]
        end = self._ends.get(length, count)
        own = tensor[: work.rows.stop, :, end - count : end]
        return own[:, 0, :, 0] if name in self._masks else own
