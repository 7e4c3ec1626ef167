"""A transformer and a convolutional model of timm's. `.ci/wheel` installs it and runs these."""

import pytest

from tests.support import wider_zoo

pytest.importorskip("timm")
pytestmark = pytest.mark.end_to_end


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "convnext_atto"])
def test_a_timm_model_matches_and_its_rows_stay_apart(name, tmp_path):
    assert not wider_zoo.assert_matches(name, tmp_path / "b").coupled
