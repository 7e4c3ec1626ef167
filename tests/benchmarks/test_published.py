import pytest

from benchmarks.published import cuts_of, obstacle

ROW = {"family": "gpt", "layers": "4", "vocab": "64", "gpus": "3", "pp": "3", "tp": "1", "dp": "1"}
ROW |= {"sharding": "none", "schedule": "1f1b", "recompute": "none", "split": "1/3/0", "note": ""}


@pytest.mark.parametrize(
    ("change", "cuts"),
    [
        ({}, ["h.1", "ln_f"]),
        ({"schedule": "interleaved"}, ["h.0", "h.1", "h.2", "h.3", "ln_f"]),
        ({"pp": "2", "note": "chunks=2"}, ["h.1", "h.2", "h.3"]),
        ({"vocab": ""}, ["h.1", "h.5"]),
    ],
)
def test_a_rows_split_becomes_cuts(change, cuts):
    assert cuts_of(ROW | change) == [f"transformer.{cut}" for cut in cuts]


def test_a_row_that_cannot_be_planned_says_why():
    changes = ({}, {"tp": "2", "gpus": "6", "sharding": "zero1"}, {"gpus": "6"})
    assert [obstacle(ROW | each) for each in changes] == ["", "", "context parallelism"]
