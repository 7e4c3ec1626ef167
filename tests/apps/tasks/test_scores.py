"""The expected values are worked out by hand."""

import pytest

from autopart.apps.tasks import scores


def test_classes():
    found = scores.of_classes([1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 1, 0, 0, 0])
    assert found == pytest.approx({"accuracy": 5 / 7, "f1": 2 / 3, "mcc": 5 / 12})
    assert scores.of_classes("aaa", "abc") == pytest.approx(
        {"accuracy": 1 / 3, "f1": 1 / 6, "mcc": 0}
    )


def test_numbers():
    found = scores.of_numbers([1, 2, 2, 10], [1, 2, 3, 4])
    assert found == pytest.approx({"pearson": 13.5 / (52.75 * 5) ** 0.5, "spearman": 0.9**0.5})
    assert scores.of_numbers([1, 1], [1, 2]) == {"pearson": 0, "spearman": 0}


def test_answers():
    found, right = ["The old tower.", "old mill", ""], [["a mill", "Old tower"], ["mill"], [""]]
    assert scores.of_answers(found, right, True) == pytest.approx(
        {"f1": 8 / 9, "exact_match": 2 / 3}
    )
    assert scores.of_answers(["1984-1-12"], [["1984-11-2"]], False)["exact_match"] == 0


def test_entities():
    tags = ["B-A", "I-A", "B-A", "I-B", "O", "I-B", "S-B", "B-A", "E-A", "E-A"]
    spans = {
        ("A", 0, 1),
        ("A", 2, 2),
        ("B", 3, 3),
        ("B", 5, 5),
        ("B", 6, 6),
        ("A", 7, 8),
        ("A", 9, 9),
    }
    assert scores.entities(tags) == spans
    found = scores.of_tags([["B-A", "O"], ["B-A", "B-B"]], [["B-A", "I-A"], ["B-A", "O"]])
    assert found == pytest.approx({"f1": 0.4, "precision": 1 / 3, "recall": 0.5, "accuracy": 0.5})


def test_transcripts():
    assert scores.of_transcripts(["The cat, sat on", "no"], ["a cat sat", "No."]) == {"wer": 0.5}
