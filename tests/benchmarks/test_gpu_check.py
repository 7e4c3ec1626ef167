import re

import pytest

import autopart
from benchmarks.gpu_check import main


@pytest.mark.end_to_end
def test_its_cpu_mode_runs_ranks_a_race_and_a_profile(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored
    with pytest.raises(SystemExit) as ended:
        main(
            [
                "ranks",
                "eager",
                "profile",
                "predictions",
                "--cpu",
                "--hardware",
                "t4",
                "--out",
                str(tmp_path),
            ]
        )
    out, err = capsys.readouterr()
    assert ended.value.code == 0, err
    assert out.count("PASSED") == 2
    assert re.findall(r"eager, (\w+) .*\dx", out) == ["unpadded", "padded"]
    assert "estimated from the t4 data sheet" in out
    assert re.findall(r"Error in (\w+): median", out) == ["forward", "backward", "memory"]
    assert re.search(r"tiny Llama .*%.*%.*% \| .*%.*%.*% \|", out)
    (profile,) = tmp_path.glob("t5-tiny.*.json")
    assert "measured on" in autopart.plan(profile, 2).origin
