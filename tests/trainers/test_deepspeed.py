import deepspeed  # noqa: F401  (so that a missing package fails at once)
import pytest

from tests.support.exported import assert_trains, exported

TARGET = "deepspeed"
pytestmark = pytest.mark.timeout(900)


def test_t5_tied_gpt2_and_the_prefix_model_get_the_unsplit_models_updates(tmp_path):
    builders = [
        exported(tmp_path / n, n, TARGET, microbatches=3)[0] for n in ("t5", "gpt2", "prefix")
    ]
    assert_trains(TARGET, 2, *builders)


def test_middle_stages_pass_on_values_of_any_kind(tmp_path):
    cases = {
        "t5": {"cut_before": ["encoder.block.1", "decoder.block.0", "decoder.block.1"]},
        "skipping": {"cut_before": [*"bcd"]},
        "frozen": {"cut_before": ["blocks.1", "blocks.2", "blocks.3"]},
        "normalised": {"recompute": "always"},
        "llama": {"recompute": "always"},
        "tied": {"replicas": 2},
    }
    builders = [
        exported(tmp_path / name, name, TARGET, 4, microbatches=4, **options)[0]
        for name, options in cases.items()
    ]
    assert_trains(TARGET, 4, *builders)


def test_bfloat16(tmp_path):
    assert_trains(TARGET, 2, exported(tmp_path, "half", TARGET, microbatches=4)[0])
