import re

import pytest

import autopart
from autopart.ir.profile import Origin
from benchmarks.gpu_check import main, nearest_sheet


@pytest.mark.end_to_end
def test_its_cpu_mode_runs_ranks_a_race_and_a_profile(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored
    with pytest.raises(SystemExit) as ended:
        main(["ranks", "eager", "profile", "--cpu", "--hardware", "t4", "--out", str(tmp_path)])
    out, err = capsys.readouterr()
    assert ended.value.code == 0, err
    assert out.count("PASSED") == 1
    assert re.findall(r"eager, (\w+) .*\dx", out) == ["unpadded", "padded"]
    assert "estimated from the t4 data sheet" in out
    assert re.findall(r"Error in (\w+): median", out) == ["forward", "backward", "memory"]
    (profile,) = tmp_path.glob("t5-tiny.*.json")
    assert "measured on" in autopart.plan(profile, 2).origin


@pytest.mark.parametrize(
    ("name", "gib", "sheet"),
    [
        ("NVIDIA H100 80GB HBM3", 79, "h100"),
        ("NVIDIA A100-SXM4-40GB", 39, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", 79, "a100-80gb"),
        ("NVIDIA GeForce RTX 2080 Ti", 11, "rtx-2080-ti"),
        ("NVIDIA T400", 2, None),
    ],
)
def test_a_gpu_is_compared_with_its_own_data_sheet(name, gib, sheet):
    assert nearest_sheet(Origin("measured", name, True, gib * 2**30, "2.11.0")) == sheet
