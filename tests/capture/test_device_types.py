"""Models that ask which type of device they are on."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import autopart
from autopart.capture import capture
from autopart.errors import AutopartError, AutopartWarning, CaptureError
from autopart.runtime.loading.bundle import Bundle
from tests.support import models
from tests.support.parity import split
from tests.support.ranks import on_ranks


def graph_for(device_type, function):
    model = models.Around(function)
    return capture(model, models.pair(2), inference=True, device_type=device_type).graph


def is_on_gpu(device):
    return device.type == "cuda"


def branching(asks):
    def function(m, x, y):
        hidden = m.a(x)
        return F.mse_loss(m.c(hidden.sin() if asks(hidden) else hidden.cos()), y)

    return function


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.is_cuda,
        lambda x: not x.is_cpu,
        lambda x: is_on_gpu(x.device),
        lambda x: "cuda" in f"{x.device}",
        lambda x: "cuda" in x.type(),
        lambda x: x.device != torch.device("cpu"),
    ],
)
def test_the_targets_side_is_taken(asks):
    with pytest.warns(AutopartWarning, match="does on cuda"):
        graph = graph_for("cuda", branching(asks))
    assert {op.name for op in graph.ops} & {"sin", "cos"} == {"sin"}
    assert graph.interface.device_type == "cuda"


@pytest.mark.filterwarnings("ignore:.*type of its device")
def test_such_a_bundle_runs_on_no_other_type(tmp_path):
    model, batch = models.Around(branching(lambda x: x.is_cuda)), models.pair(2)
    split(model, batch, tmp_path / "gpu")
    with pytest.raises(AutopartError, match="hold what it does on cuda"):
        autopart.load(tmp_path / "gpu", model.state_dict())(*batch)
    with pytest.raises(AutopartError, match="hold what it does on cuda"):
        on_ranks(tmp_path / "gpu", model.state_dict(), lambda pipe: None)
    with pytest.raises(RuntimeError, match="runs only there"):
        Bundle(tmp_path / "gpu").stage(0)(batch[0])
    if not torch.cuda.is_available():
        with pytest.raises(AutopartError, match="needs 2 GPUs"):
            autopart.verify(tmp_path / "gpu", model, batch)

    split(model, batch, tmp_path / "cpu", device_type="cpu")
    assert Bundle(tmp_path / "cpu").interface.device_type == "cpu"
    assert autopart.load(tmp_path / "cpu", model.state_dict())(*batch) == model(*batch)


def test_a_model_that_passes_its_device_on_suits_any():
    def function(m, x, y):
        device = x.device
        m.a.to(device)
        return F.mse_loss(m.a(x) + torch.ones(4, device=device), y.to(device))

    assert not graph_for("cuda", function).interface.device_type


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: not isinstance(x.device, str),
        lambda x: type(x.device) is torch.device or 1 / 0,
        lambda x: x.type(x.type()).dim() == 2,
    ],
)
def test_a_device_is_what_it_is_outside_a_trace(asks):
    graph = graph_for("cuda", branching(asks))
    assert {op.name for op in graph.ops} & {"sin", "cos"} == {"sin"}
    assert not graph.interface.device_type


@pytest.mark.parametrize(("asked", "side"), [((), "sin"), (("cpu",), "cos")])
def test_asking_about_autocast_is_asking_for_the_device(asked, side):
    model = models.Around(branching(lambda x: torch.is_autocast_enabled(*asked)))
    options = {"inference": True, "device_type": "cuda", "autocast": "bfloat16"}
    with pytest.warns(AutopartWarning, match="does on cuda"):
        graph = capture(model, models.pair(2), **options).graph
    assert {op.name for op in graph.ops} & {"sin", "cos"} == {side}


def test_a_question_that_changes_nothing_leaves_the_graph_as_it_was():
    def function(m, x, y):
        return F.mse_loss(m.a(x) + torch.ones(4, device=x.device.type), y)

    graph = graph_for("cuda", function)
    assert not graph.interface.device_type
    assert graph == graph_for("cpu", function)


def in_a_statement(m, x, y):
    with torch.autocast("cuda"):
        hidden = m.a(x)
    return F.mse_loss(m.c(hidden.float()), y)


@pytest.mark.filterwarnings("ignore")
def test_a_cuda_region_needs_no_gpu_to_be_seen():
    @torch.autocast("cuda", enabled=False)
    def precise(layer, x):
        return layer(x.float())

    @torch.autocast("cuda", torch.bfloat16)
    def decorated(m, x, y):
        return F.mse_loss(precise(m.c, m.a(x)), y)

    def linears(*args):
        return [op.autocast for op in graph_for(*args).ops if op.name == "linear"]

    assert linears("cuda", in_a_statement) == ["float16", ""]
    assert linears("cpu", in_a_statement) == ["", ""]
    assert linears("cuda", decorated) == ["bfloat16", ""]
    if not torch.cuda.is_available():
        made_before = torch.autocast("cuda")

        def reusing(m, x, y):
            with made_before:
                return m.a(x).sum()

        with pytest.raises(CaptureError, match="made before the call"):
            graph_for("cuda", reusing)


def test_a_mixture_of_experts_serves_either_type_with_the_grouped_kernel():
    """Transformers asks for the type to pick kernels. Its fallback reads values on the host."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=models.VOCABULARY, **sizes, **heads)
    model, batch = transformers.MixtralModel(config).bfloat16(), models.tokens(2, 8)
    graph = capture(
        model, {"input_ids": batch["input_ids"]}, inference=True, device_type="cuda"
    ).graph
    assert not graph.interface.device_type
    assert {op.name for op in graph.ops if "grouped" in op.name} == {"_grouped_mm"}
