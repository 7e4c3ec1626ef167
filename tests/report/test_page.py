import itertools
import json
import re
from html.parser import HTMLParser

import pytest
from autopart_cli.main import main
from click.testing import CliRunner
from msgspec.structs import replace

import autopart
from autopart.ir import files
from autopart.report import drawing, page
from autopart.solve.explain.timeline import timeline
from tests.support.processes import ROOT
from tests.support.profiles import chain_profile

EXAMPLE = ROOT / "generated" / "example"


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)


def test_the_page_answers_in_order_and_needs_nothing_else(tmp_path):
    path = tmp_path / "page.html"
    assert inspect(EXAMPLE, "--html", path).exit_code == 0
    parsed = Parsed(html := path.read_text())
    answers = ["It fits", "best_blocks", "encoder.block", "crosses", "Bottleneck", "class Stage1"]
    assert sorted(answers, key=parsed.text.index) == answers
    assert (EXAMPLE / "stage_01.py").read_text() in parsed.text
    links = [
        value for _, own in parsed.tags for key, value in own.items() if key in ("src", "href")
    ]
    assert {link[1:] for link in links} == {own["id"] for _, own in parsed.tags if "id" in own}
    assert not re.search(r"url\(|@import|<script", html)
    assert sum(own.get("class") in ("F", "B") and tag == "i" for tag, own in parsed.tags) == 32


def test_a_models_names_stay_text(tmp_path):
    evil = '"><script>alert(1)</script>[bold]\x1b[31m'
    profile = chain_profile(3)
    profile = replace(
        profile,
        model=evil,
        coupled=(evil,),
        calls=tuple(replace(call, path=call.path and evil + call.path) for call in profile.calls),
        activations={value: replace(a, name=evil) for value, a in profile.activations.items()},
    )
    plan = autopart.plan(profile, 2, path := tmp_path / "plan.json")
    parsed = Parsed(page.page(plan, timeline(plan), {0: f'"""{evil}"""'}))
    assert "script" not in dict(parsed.tags) and parsed.text.count(evil) > 5
    printed = inspect(path).stdout
    assert "[bold]?[31m" in printed and "\x1b" not in printed


def test_a_dense_timeline_keeps_each_devices_idle_share():
    plan = autopart.plan(chain_profile(16, 0), 16, microbatches=96, schedule="1f1b")
    tracks = drawing.tracks(plan, timeline(plan))
    for track, device in zip(tracks, plan.prediction.devices, strict=True):
        drawn = sum(int(n) for path in track.lines.values() for n in re.findall(r"h(\d+)", path))
        assert drawn / drawing.COLUMNS == pytest.approx(
            device.busy / plan.prediction.step_time, abs=0.02
        )


def test_the_trace_has_each_action_once_and_none_overlap(tmp_path):
    plan = autopart.plan(chain_profile(6, 2, skips=2), 3, tmp_path / "plan.json")
    inspect(tmp_path / "plan.json", "--trace", path := tmp_path / "trace.json")
    spans = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    for device, line in enumerate(plan.schedule.devices):
        for track, pattern in enumerate((r"\b[FRBIW][\d.]+", r"send\S+")):
            own = sorted(
                (s for s in spans if (s["pid"], s["tid"]) == (device, track)), key=lambda s: s["ts"]
            )
            assert sorted(span["name"] for span in own) == sorted(re.findall(pattern, line))
            assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(own))


def test_only_its_own_files_are_replaced(tmp_path):
    (mine := tmp_path / "index.html").write_text("<p>mine</p>")
    for flag in ("--html", "--trace"):
        assert inspect(EXAMPLE, flag, mine).exit_code == 2
        assert [inspect(EXAMPLE, flag, tmp_path / flag).exit_code for _ in range(2)] == [0, 0]
    assert mine.read_text() == "<p>mine</p>"


def test_device_counts_side_by_side(tmp_path):
    files.write(chain_profile(8), path := tmp_path / "profile.json")
    arguments = ["plan", str(path), "-n", "4, 1,2", "--memory", "80MiB"]
    lines = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout.splitlines()
    rows = {line.split()[0]: line for line in lines if line.strip()}
    assert "no plan" in rows["1"] and "No plan fits" in rows["-n"] and "1.00x" in rows["2"]
    gain = autopart.plan(path, 2, memory="80MiB").prediction.step_time * 2
    gain /= autopart.plan(path, 4, memory="80MiB").prediction.step_time
    assert f"{gain:.2f}x" in rows["4"] and max(map(len, lines)) <= 100
