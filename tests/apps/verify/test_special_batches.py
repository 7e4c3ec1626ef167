"""`verify` and `bench` make batches for coupled losses, groups of rows and ragged inputs too."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from autopart_cli.main import main
from click.testing import CliRunner
from torch import nn

import autopart
from autopart.apps.verify import verifier
from tests.support import models
from tests.support.parity import split
from tests.support.ranks import on_transports


class Pictured(nn.Module):
    """Each 0 in a text stands for the next picture."""

    def __init__(self, norm):
        super().__init__()
        self.embed, self.see = nn.Embedding(9, 4), nn.Linear(3, 4)
        self.blocks = nn.Sequential(norm, models.Block(4), models.Block(4))

    def forward(self, ids, pictures):
        hidden = self.embed(ids).masked_scatter((ids == 0)[..., None], self.see(pictures))
        return self.blocks(hidden.mean(1)).square().mean()


class Bagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.EmbeddingBag(9, 4), models.Block(4)

    def forward(self, tokens, offsets):
        return self.block(self.embed(tokens, offsets)).square().mean()


def contrastive(m, x, y):
    return F.cross_entropy(m.b(m.a(x)) @ m.c(y).T, torch.arange(x.shape[0]))


def preference(m, x, y):
    chosen, rejected = (m.c(m.b(m.a(x))) * y).sum(-1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def two_towers():
    return models.Around(contrastive), models.pair(2)


PICTURED = torch.tensor([[1, 0, 2, 3, 4], [0, 5, 0, 6, 0]]), torch.randn(4, 3)
BAGGED = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 3])
CASES = {
    "exact": lambda: (*two_towers(), {"coupled": "exact"}),
    "accumulated": lambda: (*two_towers(), {}),
    "groups": lambda: (models.Around(preference), models.pair(6), {}),
    "pictures": lambda: (Pictured(nn.Identity()), PICTURED, {}),
    "pictures, accumulated": lambda: (
        Pictured(nn.BatchNorm1d(4)),
        PICTURED,
        {"batch_axes": {"ids": 0}},
    ),
    "offsets": lambda: (Bagged(), BAGGED, {"batch_axes": {"offsets": 0}}),
}


@pytest.mark.parametrize("name", CASES)
def test_verify_passes_a_right_bundle_and_fails_a_wrong_one(name, tmp_path, monkeypatch):
    model, batch, options = CASES[name]()
    with warnings.catch_warnings(action="ignore"):
        split(model, batch, tmp_path, microbatches=3, **options)
    monkeypatch.setattr(verifier, "run_locally", lambda job: on_transports(tmp_path, job.work))
    assert autopart.verify(tmp_path, model, batch)

    path = tmp_path / "stage_00.py"
    wrong = "\n\nright = Stage0.forward\nStage0.forward = lambda *args: twice(right(*args))\n"
    twice = "twice = lambda t: tuple(map(twice, t)) if isinstance(t, tuple) else t + t\n"
    path.write_text(path.read_text() + wrong + twice)
    assert not autopart.verify(tmp_path, model, batch)


@pytest.mark.end_to_end
def test_coupled_exact_on_real_ranks_from_the_command_line(tmp_path):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.stdout

    model, folder = f"{__file__}:two_towers", tmp_path / "b"
    run(
        "partition",
        model,
        "-n",
        4,
        "--replicas",
        2,
        "--coupled",
        "exact",
        "--hardware",
        "t4",
        "-o",
        folder,
    )
    assert "runs once, on all of them" in run("inspect", folder, "--html", tmp_path / "plan.html")
    assert "4 ranks on gloo" in run("verify", folder, "--timeout", 60)


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", ["exact", "offsets"])
def test_bench_times_every_planned_microbatch(name, tmp_path):
    model, batch, options = CASES[name]()
    split(model, batch, tmp_path, microbatches=3, **options)
    measured = autopart.bench(tmp_path, batch, steps=1, device="cpu")
    assert "B0.2" in {span.name for span in measured.ranks[0].steps[0].spans}
