"""The lines in each file's header run as they stand, and the names of its values say something."""

import ast
import random
import shutil
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopart import codegen
from autopart.codegen import bundle_writer
from tests.support import models
from tests.support.names import meaningless_names
from tests.support.parity import assert_loaded_matches, assert_tidy, close, split
from tests.support.shared import split_shared

# A model, its batches, and its cuts: the first between blocks, and the second inside one.
CASES = {
    "llama": (models.llama, models.tokens, ["model.layers.1", "model.layers.2.self_attn.v_proj"]),
    "t5": (models.t5, models.t5_batch, ["encoder.block.1", "decoder.block.1.layer.1"]),
    "gpt2": (models.gpt2, models.tokens, ["transformer.h.1", "transformer.h.1.mlp.c_proj"]),
}
# Runs the examples of each case in turn. What one leaves in its variables, the next one reads.
RUNNER = """
import sys
sys.modules.update(dict.fromkeys(["autopart", "safetensors", "transformers"]))
import torch

found = {}
for case, (variables, examples) in torch.load("given.pt").items():
    for folder, source in examples:
        sys.path[0] = folder
        exec(source, variables)
        kept = ("hidden_states", "logits", "loss", "results")
        found[case, folder] = {name: variables.get(name) for name in kept}
        for name in ("stage_00", "stage_01", "stage_02", "totals", "pipeline"):
            sys.modules.pop(name, None)
torch.save(found, "found.pt")
"""


def writer(splitting, model, batch, devices):
    """Return a model's graph, and a function that writes a bundle whose stages start at any ops."""
    with mock.patch.object(codegen, "write_bundle") as spy:
        splitting(model, batch, "unwritten", devices, schedule="1f1b")
    _, graph, *others = spy.call_args.args

    def write(folder, cuts):
        with mock.patch.object(bundle_writer, "stage_starts", return_value=[0, *cuts]):
            codegen.write_bundle(folder, graph, *others)

    return graph, write


def example_in(path):
    header = ast.get_docstring(ast.parse(path.read_text()))
    return textwrap.dedent(header.partition("those arguments:\n")[2])


@pytest.mark.end_to_end
def test_each_files_example_gives_the_models_values_with_only_torch(tmp_path):
    given, expected = {}, {}
    for case, (build, batch_of, cuts) in CASES.items():
        model, bundle, batch = build(), tmp_path / case, batch_of(3, 7, seed=1)
        graph, write = writer(split_shared, model, batch_of(2, 8), 3)
        paths = [f"{graph.calls[op.call].path}." for op in graph.ops]
        write(bundle, [[p.startswith(f"{cut}.") for p in paths].index(True) for cut in cuts])
        examples = []
        for name in ("totals", "stage_00", "stage_01", "stage_02"):
            (alone := tmp_path / f"{case}_{name}").mkdir()
            shutil.copy(bundle / f"{name}.py", alone)
            examples.append((alone.name, example_in(bundle / f"{name}.py")))
        examples.append((case, example_in(bundle / "pipeline.py")))
        # As in a checkpoint, a tied weight is there under one name only.
        weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
        others = {"decoder_input_ids": None, "target": batch["labels"].shape[1]}
        given[case] = (batch | others | {"state_dict": weights}, examples)

        taken = []
        model.get_submodule(cuts[0]).register_forward_pre_hook(
            lambda _, arguments, taken=taken: taken.append(arguments[0])
        )
        expected[case] = (model.eval()(**batch), taken[0])
    torch.save(given, tmp_path / "given.pt")
    subprocess.run([sys.executable, "-B", "-c", RUNNER], cwd=tmp_path, check=True, timeout=120)

    found = torch.load(tmp_path / "found.pt")
    for case, (output, at_first_cut) in expected.items():
        close(found[case, f"{case}_stage_00"]["hidden_states"], at_first_cut)
        for results in (found[case, f"{case}_stage_02"], found[case, case]["results"]):
            close((results["logits"], results["loss"]), (output.logits, output.loss))


class Gated(nn.Module):
    """Like the model below, it keeps hardly any value in a variable."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + 0.5 * self.down(F.gelu(self.up(x)) * self.gate(x).sigmoid())


class Terse(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh())
        self.blocks = nn.Sequential(Gated(), Gated(), Gated(), Gated())

    def forward(self, x, y):
        result = self.blocks(self.stem(x) * 2) + x.sin()
        result = torch.cat([result[:, :2] * result[:, 2:], result[:, :2] - result[:, 2:]], -1)
        return {"loss": ((result - y) ** 2).mean() + 0.1 * result.abs().mean()}


@pytest.mark.parametrize("case", ["terse", "llama", "t5"])
@pytest.mark.end_to_end
def test_wherever_the_cuts_are_no_value_is_named_by_an_op_or_a_number(case, tmp_path):
    if case == "terse":
        graph, write = writer(split, model := Terse(), batch := models.pair(2), 6)
    else:
        model, batch = CASES[case][0](), CASES[case][1](2, 8)
        graph, write = writer(split_shared, model, batch, 6)
    placed = [at for at, op in enumerate(graph.ops) if op.scope == "placed"][2:]
    for seed in range(3):
        write(folder := tmp_path / str(seed), sorted(random.Random(seed).sample(placed, 5)))
        assert meaningless_names(folder) == [[], []]
    assert_loaded_matches(folder, model, batch)
    assert_tidy(folder)


def test_blocks_share_a_class_though_their_inputs_have_different_names(tmp_path):
    split(Terse(), models.pair(2), tmp_path, 1)
    assert (tmp_path / "stage_00.py").read_text().count("class Gated") == 1


def test_the_stage_that_gathers_says_so(tmp_path):
    model = models.Around(lambda m, x, y: (m.a(x) @ m.b(y).T).logsumexp(1).mean())
    plan = split(model, models.pair(2), tmp_path, coupled="exact")
    says = ["it runs once" in path.read_text() for path in sorted(tmp_path.glob("stage_*.py"))]
    assert says == [False] * (len(plan.stages) - 1) + [True]
