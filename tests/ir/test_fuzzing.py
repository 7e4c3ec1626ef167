"""Whatever is done to a file, reading it gives a clear error or something that can be used."""

import json
import random

import pytest

import autopart
from autopart.api import read_plan
from autopart.errors import AutopartError
from autopart.ir import files
from autopart.report import figures, page, plans, tables
from autopart.solve.explain.timeline import timeline
from tests.support.processes import ROOT
from tests.support.profiles import chain_profile

pytestmark = pytest.mark.filterwarnings("ignore:.*has been edited")

VALUES = [None, -1, 0, 1, 2, 3, 10**30, 1e308, 1e-320, 0.5, True, [], {}, [[]], {"": 0}]
VALUES += ["", " ", "2", "F0.0", "11GB", "nan", "inf", "gpipe", "blocks.1", "\\ud800", "é" * 300]


def mutated(data, draw):
    if not isinstance(data, dict | list) or not data or draw.random() < 0.05:
        return draw.choice(VALUES)
    key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
    chance = draw.random()
    if chance < 0.05:
        del data[key]
    elif chance < 0.1 and isinstance(data, list):
        data.insert(draw.randrange(len(data)), data[key])
    else:
        data[key] = mutated(data[key], draw)
    return data


def damaged(text, draw):
    if draw.random() < 0.85:
        return json.dumps(mutated(json.loads(text), draw)).replace("\\\\u", "\\u").encode()
    raw, at = text.encode(), draw.randrange(len(text))
    return raw[:at] + draw.choice([b"", draw.randbytes(1) + raw[at + 1 :], raw[at + 1 :]])


def shown(plan):
    assert json.dumps(figures.figures(plan), allow_nan=False)
    assert page.page(plan, timeline(plan), {}).encode()
    with (out := tables.console()).capture():
        plans.print_plan(out, plan)


@pytest.mark.parametrize("kind", ["profile", "plan", "cluster"])
def test_a_clear_error_or_a_usable_plan(kind, tmp_path, count=250, seed=0):
    profile, path, draw = chain_profile(2, ops=2), tmp_path / "file.json", random.Random(seed)
    files.write(profile, tmp_path / "profile.json")
    text, read = {
        "profile": (files.dumps(profile), lambda: autopart.plan(path, 2, schedule="1f1b")),
        "plan": (files.dumps(autopart.plan(profile, 2)), lambda: read_plan(path)),
        "cluster": (
            (ROOT / "profiles" / "mixed-gpus.cluster.json").read_text(),
            lambda: autopart.plan(profile, 2, cluster=path, schedule="1f1b"),
        ),
    }[kind]
    refused = 0
    for _ in range(count):
        path.write_bytes(damaged(text, draw))
        try:
            shown(read())
        except AutopartError as error:
            refused += 1
            assert 20 < len(str(error)) < 2000
    assert 0.3 * count < refused < 0.98 * count
