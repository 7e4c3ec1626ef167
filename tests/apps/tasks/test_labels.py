import types

import pytest

from autopart.apps.tasks.labels import Labels
from autopart.errors import FileError


@pytest.mark.parametrize(
    ("own", "texts", "names", "values"),
    [
        (["LABEL_0", "LABEL_1"], ["1.0", "1"], ["LABEL_0", "LABEL_1"], [1, 1]),
        (["LABEL_0", "LABEL_1"], ["Yes", "no", "YES"], ["no", "Yes"], [1, 0, 1]),
        (["LABEL_0", "LABEL_1"], ["10", "1"], ["1", "10"], [1, 0]),
        (["POSITIVE", "NEGATIVE"], ["negative", "0"], ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["1", "2"], ["1"], ["1", "2"], [0]),
        (["LABEL_0"], ["2.5"], ["LABEL_0"], [2.5]),
    ],
)
def test_labels_by_name_or_number(own, texts, names, values):
    labels = Labels(types.SimpleNamespace(id2label=own, num_labels=len(own)))
    for text in texts:
        labels.see(text)
    labels.settle()
    assert (labels.names, list(map(labels.value, texts))) == (names, values)


@pytest.mark.parametrize(
    ("texts", "names", "warning"),
    [
        (["spam", "ham"], ["ham", "spam"], "take the place"),
        (["1"], ["YES", "NO"], "0 YES, 1 NO"),
        (["no", "yes"], ["YES", "NO"], ""),
    ],
)
def test_a_trained_head_says_what_becomes_of_its_names(texts, names, warning):
    labels = Labels(types.SimpleNamespace(id2label=["YES", "NO"], num_labels=2), may_rename=True)
    for text in texts:
        labels.see(text)
    labels.settle()
    assert labels.names == names and warning in labels.warning
    assert bool(warning) == bool(labels.warning)


def test_a_new_head_keeps_the_order_of_classes_that_a_file_declares():
    labels = Labels(types.SimpleNamespace(id2label=["LABEL_0", "LABEL_1"], num_labels=2))
    with pytest.raises(FileError, match="--num-labels 3"):
        labels.declare(["a", "b", "c"])
    labels.declare(["unacceptable", "acceptable"])
    labels.see("acceptable")
    labels.settle()
    assert labels.value("acceptable") == 1
