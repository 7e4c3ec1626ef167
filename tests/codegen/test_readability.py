import ast
import collections

import pytest
import torch
from torch import nn

import autopart
from autopart.errors import AutopartError, InputError
from tests.support import models
from tests.support.parity import assert_loaded_matches, assert_tidy, close, gradients, split
from tests.support.shared import split_shared


def classes_in(path):
    return [
        node.name for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)
    ]


def test_blocks_share_a_class_and_a_loop_and_a_cut_block_is_a_part(tmp_path):
    model, folder = models.Stack(blocks=7), tmp_path / "b"
    split(model, models.stack_batch(2), folder, cut_before=["blocks.3.down"], schedule="1f1b")
    assert classes_in(folder / "stage_00.py") == ["Block", "BlockPart", "Stage0"]
    text = (folder / "stage_00.py").read_text()
    assert "self.up = nn.Linear(8, 16)" in text
    assert "for index in range(3):\n            hidden = self.blocks[str(index)](hidden)" in text
    assert "hidden  " in text.partition("import")[0]
    assert "torch.ops" not in text
    assert_tidy(folder)


class Widening(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.up = nn.Linear(width, 2 * width)

    def forward(self, x):
        return self.up(x).reshape(x.shape[0], self.width, 2).softmax(-1).flatten(1) * 1e-2


def test_modules_that_differ_only_in_size_share_a_class(tmp_path):
    model = nn.Sequential(Widening(4), Widening(8), Widening(16))
    batch, loss_fn = models.pair(2)[:1], lambda output: output[:, 0].sum()
    split(model, batch, tmp_path / "b", 1, loss_fn=loss_fn)
    assert classes_in(tmp_path / "b" / "stage_00.py") == ["Widening", "Stage0"]
    assert "Widening(width=8, out_features=16)" in (tmp_path / "b" / "stage_00.py").read_text()
    close(autopart.load(tmp_path / "b", model.state_dict())(*batch), model(*batch))


def test_stages_compile_as_whole_graphs(tmp_path):
    model, batch = models.gpt2().eval(), models.tokens(3, 7)
    split_shared(model, models.tokens(2, 8), tmp_path / "b")
    module = autopart.load(tmp_path / "b", model.state_dict())
    for stage in vars(module)["_autopart_pipeline"].children():
        stage.compile(backend="aot_eager", fullgraph=True)
    for each in (module, model):
        each(**batch).loss.backward()
    close(gradients(module), gradients(model))


def test_an_edit_is_what_runs(tmp_path):
    model, batch = models.Stack(), models.stack_batch(2)
    split(model, batch, tmp_path / "b", 1)
    path = tmp_path / "b" / "stage_00.py"
    path.write_text(path.read_text().replace("F.gelu", "F.relu"))
    edited = autopart.load(tmp_path / "b", model.state_dict())(**batch)["loss"]
    assert not torch.allclose(edited, model(**batch)["loss"])


def test_a_fixed_size_is_announced_and_refused_by_name(tmp_path):
    model = models.Around(lambda m, x, y: m.b(m.a(x) * torch.ones(6, 1) * y[..., None]).mean())
    batch = (models.pair(2, 6)[0], torch.ones(2, 6, dtype=torch.long))
    with pytest.warns(autopart.AutopartWarning, match="fixes axis 1 of y at 6"):
        split(model, batch, tmp_path / "b")
    assert "int64 [batch, 6]\nA number is a size" in (tmp_path / "b" / "pipeline.py").read_text()
    assert_loaded_matches(tmp_path / "b", model, batch)
    with pytest.raises(InputError, match="fixes axis 1 of x at 6"):
        autopart.load(tmp_path / "b", model.state_dict())(batch[0][:, :5], batch[1][:, :5])


@torch.library.custom_op("autopart_tests::on_cpu", mutates_args=(), device_types="cpu")
def on_cpu(x: torch.Tensor) -> torch.Tensor:
    return x.sign()


on_cpu.register_fake(torch.empty_like)


class Signing(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if self.training else on_cpu(x.detach()))


def test_an_op_that_the_target_lacks_is_reported_with_its_module(tmp_path):
    model = models.Around(lambda m, x, y: m.c(m.b(m.a(x))).mean())
    model.b = Signing(4, 4)
    with pytest.raises(AutopartError, match=r"b uses autopart_tests.on_cpu.* no kernel for t4"):
        split(model, models.pair(2), tmp_path / "b")
    with pytest.warns(autopart.AutopartWarning, match="not standalone"):
        split(model, models.pair(2), tmp_path / "b", hardware=None)
    assert_loaded_matches(tmp_path / "b", model, models.pair(3))


def test_a_strided_network_has_one_graph_and_real_layers(tmp_path):
    layers = (each for _ in range(3) for each in (nn.Conv2d(2, 2, 3, 2, 1), nn.BatchNorm2d(2)))
    model = nn.Sequential(collections.OrderedDict(body=nn.Sequential(*layers)))
    with pytest.warns(autopart.AutopartWarning):
        split(model, (torch.randn(2, 2, 16, 16),), tmp_path / "b", 1, loss_fn=lambda y: y.mean())
    text = (tmp_path / "b" / "stage_00.py").read_text()
    assert classes_in(tmp_path / "b" / "stage_00.py") == ["Stage0"]
    assert "other_sizes" not in text
    assert "getattr" not in text
