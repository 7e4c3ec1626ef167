"""Calls that a bundle lacks: captured on demand for Transformers, or else named with a remedy."""

import copy
import re
import shutil

import pytest
import torch

import autopart
from autopart.api._load import load
from autopart.api._pipeline import Pipeline
from autopart.errors import InputError
from autopart.frontend.call_text import call_as_text, call_from_text
from autopart.ir.interface import Input
from tests.support import models
from tests.support.parity import (
    assert_ranks_hold,
    assert_same_outputs,
    close,
    gradients,
    reference,
    split,
)
from tests.support.ranks import on_transports
from tests.support.shared import split_shared


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = models.llama(2), tmp_path_factory.mktemp("lacking") / "bundle"
    split_shared(model, models.tokens(2, 8), folder, cut_before="model.layers.1")
    return folder, model


def without(batch, *names):
    return {name: item for name, item in batch.items() if name not in names}


def packed(rows, length):
    positions = (torch.arange(length) % 4).repeat(rows, 1)
    return without(models.tokens(rows, length), "attention_mask") | {
        "position_ids": positions,
        "use_cache": False,
    }


def embedded(rows, length):
    embeddings = torch.linspace(0, 99, rows * length * 16).sin().view(rows, length, 16)
    return without(models.tokens(rows, length), "input_ids") | {"inputs_embeds": embeddings}


CALLS = {
    "no mask": lambda *shape: without(models.tokens(*shape), "attention_mask"),
    "packed": packed,
    "embeddings": embedded,
    "all states": lambda *shape: models.tokens(*shape) | {"output_hidden_states": True},
}


@pytest.mark.end_to_end
def test_a_loaded_model_takes_the_optional_arguments(llama):
    folder, model = llama
    module = load(folder, model.state_dict())
    with pytest.warns(autopart.AutopartWarning, match="captured now") as warned:
        for make in CALLS.values():
            for batch in (make(3, 16), make(1, 5)):  # the first is as long as the model is wide
                output, _, expected = reference(model, batch, True)
                module.zero_grad()
                assert_same_outputs(found := module(**batch), output)
                found.loss.backward()
                close(gradients(module), expected)
        last = {"inputs_embeds": embedded(3, 7)["inputs_embeds"], "logits_to_keep": 1}
        for each in (last, last | {"inputs_embeds": embedded(2, 9)["inputs_embeds"]}):
            close(module.eval()(**each).logits, model(**each).logits)
    assert len(warned) == len(CALLS) + 1
    twin = copy.deepcopy(module)
    twin.lm_head.weight.data.zero_()
    assert not twin(**last).logits.any()
    assert module(**last).logits.any()
    module.get_submodule("lm_head").register_forward_hook(print)
    with pytest.raises(InputError, match="lm_head has a hook"):
        module(**last)


@pytest.mark.end_to_end
def test_a_pipeline_steps_on_such_a_call_and_then_on_its_own(llama):
    (folder, model), batches = llama, [embedded(7, 6), models.tokens(5, 8)]

    def work(transport):
        pipe, found = Pipeline(folder, model.state_dict(), transport=transport), []
        for batch in batches:
            pipe.zero_grad()
            found.append((pipe.step(batch), gradients(pipe)))
        return found, pipe.predict(microbatches=iter(batches))

    with pytest.warns(autopart.AutopartWarning, match="captured now"):
        ranks = on_transports(folder, work)
    for index, batch in enumerate(batches):
        output, loss, expected = reference(model, batch, True)
        assert_ranks_hold([steps[index][1] for steps, _ in ranks], expected)
        for steps, outputs in ranks:
            close(steps[index][0], loss)
            assert_same_outputs(outputs[index], output)


@pytest.mark.end_to_end
def test_stage_files_that_the_config_does_not_give_are_not_replaced(llama, tmp_path):
    folder, batch = shutil.copytree(llama[0], tmp_path / "bundle"), packed(2, 6)
    stage = folder / "stage_01.py"
    stage.write_text(stage.read_text().replace("F.silu", "F.gelu"))
    module = load(folder, llama[1].state_dict())
    with pytest.raises(InputError, match=r"(?s)--other-batch .* does not give these stage files"):
        module(**batch)
    assert module(**models.tokens(2, 6)).loss.isfinite()


class Optional(models.Stack):
    def forward(self, input_ids, labels, offsets=None, scale=1):
        shifted = input_ids if offsets is None else (input_ids + offsets) % models.VOCABULARY
        output = super().forward(shifted, labels)
        return output | {"logits": output["logits"] * scale}


def test_the_remedy_that_a_refusal_names_works(tmp_path):
    """The example has one row, so only the text can tell that all rows share the offsets."""
    model = Optional(2)
    batch = models.stack_batch(3, 7) | {"offsets": torch.arange(7)[None], "scale": 2}
    split(model, models.stack_batch(1), tmp_path)
    with pytest.raises(InputError) as refusal:
        load(tmp_path, model.state_dict())(**batch)
    (text,) = re.findall("--other-batch '(.*?)'", str(refusal.value))
    assert text == "input_ids, labels, offsets=int64[1, seq], scale=2"
    split(model, models.stack_batch(1), tmp_path, other_batches=[text])
    assert_same_outputs(load(tmp_path, model.state_dict())(**batch), model(**batch))


@pytest.mark.parametrize(
    ("branch", "is_same"),
    [
        (lambda h, y: h + y[:1].expand(h.shape[0], -1) if h.shape[0] != 1 else h + y[:1], True),
        (lambda h, y: h * 2 if h.shape[0] != 1 else h * 3, False),
        (lambda h, y: h + h.sum(1, keepdim=True).squeeze()[..., None], False),
    ],
)
def test_another_call_takes_one_row_only_if_a_trace_shows_no_difference(branch, is_same, tmp_path):
    class Branching(models.Around):
        def forward(self, x, y=None):
            return self.b(self.a(x) if y is None else self.function(self.a(x), y))

    model, (x, y) = Branching(branch), models.pair(1)
    split(model, models.pair(2)[:1], tmp_path, 1, other_batches=[models.pair(2)], inference=True)
    module = load(tmp_path, model.state_dict())
    if is_same:
        close(module(x, y), model(x, y))
    else:
        with pytest.raises(InputError, match="batch != 1"):
            module(x, y)


@pytest.mark.parametrize(
    ("shape", "written"),
    [((3, 7, 7), "[batch, seq, 7]"), ((3, 1, 7, 7), "[batch, 1, seq, seq]"), ((), "[()]")],
)
def test_a_new_tensor_is_written_with_the_calls_sizes(shape, written):
    known = [Input("ids", "ids", "float32", ("batch", "seq"), 0)]
    call = {"ids": torch.ones(3, 7), "new": torch.ones(shape)}
    text = call_as_text(known, call, {})
    assert text == f"ids, new=float32{written}"
    close(call_from_text(text, call, {"batch": 3, "seq": 7}), call)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("idz", "has no input idz. Did you mean 'ids'"),
        ("a=int65[2]", "no dtype int65"),
        ("a=int64[length]", "'length' is not allowed"),
        ("a=print(1)", "no tensor and no constant"),
        ("ids) + (1", "no list of arguments"),
        ("a=[", "Cannot read the call"),
    ],
)
def test_a_text_that_is_no_call_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        call_from_text(text, {"ids": torch.ones(2)}, {"batch": 2})
