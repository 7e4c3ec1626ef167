from pathlib import Path

import pytest

import autopart
from autopart.errors import AutopartError, FileError
from autopart.ir import files, sizes, units
from autopart.ir.cluster import read_cluster
from autopart.ir.profile import Profile
from tests.support.profiles import chain_profile

PROFILES = Path(__file__).parents[2] / "profiles"
ORIGIN = chain_profile(1).origin


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "damaged or not JSON"),
        (lambda text: "", "damaged or not JSON"),
        (lambda text: "[]", "not a profile"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "Upgrade autopart"),
        (
            lambda text: text.replace("autopart-profile", "autopart-plan"),
            "but an autopart-plan file",
        ),
        (lambda text: text.replace('"dtype"', '"dtipe"'), "unknown field `dtipe`"),
        (lambda text: text.replace("[0.01,", "[-0.01,"), "out of range"),
        (lambda text: text.replace("[0.01,", "[NaN,"), "not a usable number"),
        (lambda text: text.replace('"linear",2,0', '"linear",2,99'), "node 0 refers"),
    ],
)
def test_a_damaged_file_is_explained(damage, message, tmp_path):
    files.write(chain_profile(2), path := tmp_path / "profile.json")
    assert files.read(Profile, path) == chain_profile(2)
    path.write_text(damage(path.read_text()))
    with pytest.raises(FileError, match=message):
        autopart.plan(path, 2, tmp_path / "plan.json")
    assert list(tmp_path.iterdir()) == [path]


def test_another_file_is_never_overwritten(tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(FileError, match="is not a plan"):
        autopart.plan(chain_profile(2), 2, path)
    assert path.read_text() == "{}"


def test_a_cluster_file_as_people_save_it(tmp_path):
    text = (
        '{"hosts": [{"count": "2",\r\n"devices": [{"hardware": "A100 80GB"}, {"memory": '
        '"11 gib"}]}], "network": {"bandwidth": "10Gbps"}}'
    )
    (path := tmp_path / "cluster.json").write_text(text, encoding="utf-8-sig")
    found = read_cluster(path, ORIGIN)
    assert [(d.host, d.hardware, d.memory >> 30) for d in found.devices] == [
        (h, *kind) for h in (0, 1) for kind in (("a100-80gb", 79), ("", 11))
    ]
    assert (found.link(0, 1).bandwidth, found.link(1, 2).bandwidth) == (12e9, 1.25e9)


@pytest.mark.parametrize("path", sorted(PROFILES.glob("*.json")), ids=lambda path: path.name)
def test_the_shipped_files_open(path):
    if path.name.endswith(".cluster.json"):
        assert len(read_cluster(path, ORIGIN).devices) > 1
    else:
        assert files.dumps(files.read(Profile, path)) == path.read_text()


def test_units():
    assert [units.parse_bytes(text) for text in ("11GB", "11 GiB", "1.5k", 4096)] == [
        11e9,
        11 * 2**30,
        1500,
        4096,
    ]
    assert [units.parse_bandwidth(text) for text in ("12GB/s", "8 Gbit/s", "1GiB/s")] == [
        12e9,
        1e9,
        2**30,
    ]
    for parse, text in (
        (units.parse_bytes, "11"),
        (units.parse_bytes, "-1GB"),
        (units.parse_bandwidth, "10Gb/s"),
        (units.parse_seconds, "soon"),
    ):
        with pytest.raises(AutopartError):
            parse(text)


def test_a_size_runs_no_code():
    assert sizes.evaluate("max(2, (seq + 1) // 2) * batch", {"seq": 7, "batch": 3}) == 12
    for text in ("__import__('os')", "batch.real", "[1][0]", "math.__name__"):
        with pytest.raises(ValueError, match="not allowed"):
            sizes.evaluate(text, {"batch": 1})
