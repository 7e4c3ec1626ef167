import json
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import check_device_map, find_tied_parameters

import autopart
from tests.support import models, zoo
from tests.support.fake_devices import fake_batch, faked
from tests.support.parity import close, split


def device_map_of(model, batch, folder, devices, original=None, **options):
    split(model, batch, folder / "bundle", devices, target="device-map", **options)
    found = json.loads(autopart.export_to(folder / "bundle", "device-map").path.read_text())
    assert set(found.values()) == set(range(devices))
    check_device_map(original or model, found)
    return found


def run_on_fake_devices(model, batch, device_map):
    devices = {key: f"cpu:{device}" for key, device in device_map.items()}

    def device_of(name):
        (key,) = (key for key in devices if f"{name}.".startswith(f"{key}."))
        return devices[key]

    for names in find_tied_parameters(model):
        assert len(set(map(device_of, names))) == 1
    # accelerate tells tied tensors by their addresses, which fake ones lack.
    untied = mock.patch("accelerate.big_modeling.find_tied_parameters", return_value=[])
    with untied, faked(model, device_of):
        accelerate.dispatch_model(model, devices, main_device="cpu:0")
        return model(**fake_batch(batch, "cpu:0"))


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        *(("causal-lm", name) for name in ("gpt2", "llama", "opt", "bloom", "gemma2", "gpt_neox")),
        *(("seq2seq-lm", name) for name in ("t5", "bart")),
        ("masked-lm", "bert"),
        ("image-classification", "vit"),
    ],
)
def test_accelerate_dispatches_it_and_a_forward_runs(task, model_type, tmp_path):
    model, batch = zoo.build(task, model_type).eval(), zoo.batch(task, 2, 8, 0)
    shape = model(**batch).logits.shape
    device_map = device_map_of(model, batch, tmp_path, 3, inference=True)
    output = run_on_fake_devices(model, batch, device_map)
    assert (output.logits.shape, str(output.logits.device)) == (shape, "cpu:0")


def test_a_cut_between_t5s_sublayers_runs_and_one_inside_attention_would_not(tmp_path):
    batch, cut = models.t5_batch(2, 8) | {"use_cache": False}, "encoder.block.1.layer.1"
    device_map = device_map_of(models.t5(), batch, tmp_path, 2, cut_before=cut)
    assert (device_map["encoder.block.1.layer.0"], device_map[cut]) == (0, 1)
    run_on_fake_devices(models.t5().eval(), batch, device_map)

    del device_map["encoder.block.1.layer.0"]
    for name, _ in models.t5().encoder.block[1].layer[0].named_parameters():
        owner = name.removesuffix(".weight")
        device_map[f"encoder.block.1.layer.0.{owner}"] = int(owner.endswith(".k"))
    with pytest.raises(RuntimeError, match=r"different devices|same device"):
        run_on_fake_devices(models.t5().eval(), batch, device_map)


def test_a_classifiers_loss_stays_with_its_labels(tmp_path):
    model = transformers.BertForSequenceClassification(models.bert(4).config)
    batch = {"input_ids": models.tokens(2, 8)["input_ids"], "labels": torch.tensor([0, 1])}
    device_map = device_map_of(model, batch, tmp_path, 2)
    assert run_on_fake_devices(model.eval(), batch, device_map).loss.shape == ()


def test_a_plain_models_loss_stays_with_its_labels(tmp_path):
    model, batch = models.Stack(), models.stack_batch(2)
    device_map = device_map_of(model, batch, tmp_path, 3)
    assert device_map["head"] == 0
    assert run_on_fake_devices(model, batch, device_map)["loss"].shape == ()


@pytest.mark.parametrize("name", ["t5", "gpt2", "llama"])
def test_from_pretrained_takes_its_keys(name, tmp_path):
    model, batch = getattr(models, name)().eval(), models.tokens(2, 8)
    model.save_pretrained(tmp_path / "model")
    device_map = device_map_of(str(tmp_path / "model"), None, tmp_path, 2, model, seq_len=8)
    real = {key: ("cpu", "disk")[device] for key, device in device_map.items()}
    loaded = type(model).from_pretrained(
        tmp_path / "model", device_map=real, offload_folder=tmp_path
    )
    assert loaded.hf_device_map == real
    with torch.no_grad():
        close(loaded(**batch).logits, model(**batch).logits)
