import pytest

from tests.support.shown import assert_learns, run_example

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("name", ["with_torch_pipelining.py", "with_deepspeed.py"])
def test_the_builders_examples_learn(name, tmp_path):
    assert_learns(run_example(name, tmp_path)[-1])


def test_one_process_learns_in_each_way(tmp_path):
    for printed in run_example("in_one_process.py", tmp_path):
        assert_learns(printed)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("device_map", "\nloss "), ("megatron", "PP rank 1"), ("torchtitan", "norm, lm_head")],
)
def test_the_other_examples_run(name, expected, tmp_path):
    assert expected in run_example(f"with_{name}.py", tmp_path)[-1]
