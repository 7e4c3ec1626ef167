"""How examples are packed into rows and microbatches."""

import random

import pytest

from autopart.apps.data.run_options import DataOptions
from autopart.apps.tasks.batches import Collator, Example
from autopart.apps.tasks.model import TaskModel
from autopart.runtime.loading.bundle import Bundle
from tests.support import texts


@pytest.fixture(scope="module")
def collator():
    """Its plan has two microbatches of two rows."""
    return Collator(TaskModel(Bundle(texts.causal_bundle()), None, DataOptions()))


def packed(collator, lengths):
    rows = [[number + 5] * length for number, length in enumerate(lengths)]
    return collator.packed([Example({"input_ids": row, "labels": row}) for row in rows], 16)


def test_each_example_is_packed_once_and_no_microbatch_is_larger_than_planned(collator):
    draw = random.Random(0)
    for _ in range(50):
        lengths = draw.choices(range(2, 17), k=draw.randint(1, 20))
        batches = [each["input_ids"] for each in packed(collator, lengths)]
        assert all(len(ids) <= 2 and ids.shape[1] <= 16 for ids in batches)
        found = [sum(int((ids == at + 5).sum()) for ids in batches) for at in range(len(lengths))]
        assert found == lengths


@pytest.mark.parametrize(
    ("lengths", "rows"),
    [
        ([4] * 4, [1, 1]),
        ([16, 16, 8, 8, 6, 5, 5], [2, 2]),  # which only fits if the two halves share a row
        ([16] * 5, [1, 1, 1, 2]),  # both runs of the schedule are full
    ],
)
def test_rows_in_each_microbatch(collator, lengths, rows):
    assert sorted(len(each["input_ids"]) for each in packed(collator, lengths)) == rows
