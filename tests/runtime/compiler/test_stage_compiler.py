"""Compiled stages give the unsplit model's results, from one graph for each distinct block."""

import ast
import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

import autopart
from autopart.runtime.compiler import outlining
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors
from autopart.solve.schedule.fitting import ScheduleSettings
from tests.support import models
from tests.support.compiling import having, record_graphs
from tests.support.forced_plans import forced_plan, kinds
from tests.support.parity import assert_pipeline_matches, close, gradients, split
from tests.support.shared import sharing_captures


class WithUnusedHead(models.Stack):
    def __init__(self):
        super().__init__(blocks=6, tied=True, dropout=0.25)
        self.unused = nn.Linear(models.VOCABULARY, 2)

    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels)
        return output | {"other": self.unused(output["logits"])}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Tied weights and dropout, with a split backward, and two stages on each device."""
    torch.manual_seed(0)
    model, batch = WithUnusedHead(), models.stack_batch(2)
    plan, _ = forced_plan(model, batch, 2, 2, ScheduleSettings("greedy", split=True, slack=2))
    folder = tmp_path_factory.mktemp("stack")
    with sharing_captures():
        costs = autopart.profile(model, batch, hardware="t4", compile=True)
    with sharing_captures(), pytest.warns(autopart.AutopartWarning, match="edited"):
        edited = replace(plan, compiled=True)
        plan = autopart.partition(model, batch, 2, folder, plan=edited, profile=costs)
    assert {"I", "W"} <= kinds(plan)
    return folder, model


def whole_blocks(graphs):
    return sum(all(part in g for part in ("layer_norm", "l_hidden_ + dropout")) for g in graphs)


def test_a_pipeline_compiles_a_block_once_on_each_rank(stack, monkeypatch):
    (folder, model), graphs = stack, record_graphs(monkeypatch)
    assert_pipeline_matches(folder, model, models.stack_batch(8), modes=[True])
    assert whole_blocks(graphs) == 2
    assert having(graphs, "cross_entropy") == 1
    assert having(graphs, "tapped_layer") > having(graphs, "_nn.linear") == 0


def test_load_compiles_once_more_for_all_other_sizes(stack, monkeypatch):
    (folder, model), graphs = stack, record_graphs(monkeypatch)
    module, original = autopart.load(folder, model.state_dict()).train(), copy.deepcopy(model)
    counts = []
    for rows, length in [(2, 6), (3, 9), (4, 7), (5, 12)]:
        losses = []
        for each in (module, original.train()):
            torch.manual_seed(rows)
            losses.append(each(**models.stack_batch(rows, length))["loss"])
            losses[-1].backward()
        close(*losses)
        counts.append(whole_blocks(graphs))
    assert counts == [1, 2, 2, 2]
    close(gradients(module), gradients(original), 10)


def test_a_class_that_is_edited_in_one_file_is_that_file_s_own(stack, tmp_path):
    def block_classes(folder):
        bundle = Bundle(folder)
        stages = map(bundle.stage, range(len(bundle.plan.stages)))
        blocks = (block for stage in stages for block in stage.modules())
        return {type(block).__base__ for block in blocks if type(block).__name__ == "Block"}

    assert len(block_classes(stack[0])) == 1
    folder = shutil.copytree(stack[0], tmp_path / "edited")
    path = next(p for p in sorted(folder.glob("stage*")) if "class Block(" in p.read_text())
    path.write_text(path.read_text().replace("F.gelu", "F.relu"))
    assert len(block_classes(folder)) == 2


class Branching(nn.Linear):
    def forward(self, hidden):
        for _ in range(int(self.weight.isfinite().sum().item()) // 16):
            hidden = super().forward(hidden)
        return hidden


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.opaque, self.last = nn.Linear(4, 4), Branching(4, 4), nn.Linear(4, 4)

    def forward(self, hidden):
        return hidden + F.dropout(self.last(self.opaque(self.first(hidden).sin()).cos()), 0.5)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.square().mean()


@pytest.fixture(scope="module")
def with_opaque_code(tmp_path_factory):
    model, folder = Layers(), tmp_path_factory.mktemp("opaque")
    with pytest.warns(autopart.AutopartWarning, match="kept"):
        split(model, (torch.randn(2, 4),), folder, 1, microbatches=1, compile=True)
    return folder, model


@pytest.mark.parametrize(
    "how", [{"recompute": True}, {"recomputed_blocks": ("layers.0", "layers.2")}], ids=str
)
def test_recomputation_around_opaque_code_drops_what_forward_did(
    with_opaque_code, how, monkeypatch
):
    (folder, model), graphs = with_opaque_code, record_graphs(monkeypatch)
    model, hidden, bundle = copy.deepcopy(model), torch.randn(2, 4), Bundle(folder)
    planned = replace(bundle.plan.stages[0], **how)
    cpu, only_blocks = torch.device("cpu"), replace(planned, recompute=False)
    bundle.plan = replace(bundle.plan, stages=(only_blocks,))
    Tensors(bundle, model.state_dict(), cpu).fill(stage := bundle.stage(0))
    ports, flags = bundle.manifest.stages[0], bundle.manifest.flags
    runner = StageRunner(stage.train(), ports, planned, flags, (), cpu, compiled=True)
    call = match(bundle.interface, (hidden,), {}, True, lambda call: {})
    totals = take_totals(bundle.totals(), bundle.manifest, call, cpu)

    torch.manual_seed(1)
    loss = runner.forward(0, call, totals, split=True)[call.variant.loss]
    if planned.recompute:
        runner.recompute(0)
    runner.backward(0, {call.variant.loss: torch.ones_like(loss)})
    assert stage.get_parameter("layers.2.first.weight").grad is None
    runner.weight_gradients(0)
    torch.manual_seed(1)
    model(hidden).backward()
    close(gradients(stage), gradients(model))
    # The first block's input needs no gradient, which takes graphs of its own.
    assert (having(graphs, ".sin("), having(graphs, ".cos(")) == (2, 2)
    assert not having(graphs, "isfinite")


def test_parallelize_compiles_and_its_copy_has_its_own_weights(monkeypatch):
    model, batch = models.Stack(), models.stack_batch(4)
    graphs, options = record_graphs(monkeypatch), {"hardware": "t4", "recompute": "always"}
    with sharing_captures():
        module = autopart.parallelize(model, batch, ["cpu", "cpu"], compile=True, **options)
    twin = copy.deepcopy(module)
    for each in (model, module, twin):
        each(**batch)["loss"].backward()
    close(gradients(module), gradients(model))
    close(gradients(twin), gradients(model))
    assert having(graphs, "layer_norm") == having(graphs, "gelu") > 0


FORWARD = """
def forward(self, a, b, flag):
    c = a + 1
    if flag:
        d = c * 2
    else:
        d = None
    c += b
    with self.region:
        e = block(c)
        if d is not None:
            e = block(e + d)
            d = -e
        b = e * c
    return b + 1, d, a
"""


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("is_stage", [False, True])
def test_outlining_keeps_what_a_function_does(flag, is_stage):
    (forward,) = ast.parse(FORWARD).body
    outline = outlining.Outline(forward, lambda line: "block" in ast.unparse(line), is_stage)
    assert len(outline.parts) == 4
    stage = type("Stage", (), {"region": torch.no_grad(), outlining.IS_UNUSED: lambda *_: False})
    results = []
    for functions in ([forward], [outline.driver, *outline.parts]):
        names = {"block": lambda x: x * x, outlining.DETACHED: outlining.detached}
        exec(compile(ast.Module(functions, []), "", "exec"), names)
        results.append(names["forward"](stage(), 2, 3, flag))
    assert results[0] == results[1]
