import json

import pytest
import torch
from safetensors.torch import save_file

import autopart
from autopart.errors import FileError
from autopart.frontend.checkpoints import Checkpoint, read_tensor
from autopart.ir.interface import StateTensor
from tests.support import models, zoo
from tests.support.parity import ESTIMATED, assert_same_outputs, close


@pytest.mark.end_to_end
def test_a_moved_bundle_reads_a_sharded_folder_and_its_unsaved_buffers(tmp_path):
    models.llama(2).save_pretrained(tmp_path / "a" / "llama", max_shard_size="8KB")
    autopart.partition(
        tmp_path / "a" / "llama",
        devices=2,
        out=tmp_path / "a" / "b",
        seq_len=8,
        inference=True,
        **ESTIMATED,
    )
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    assert autopart.verify(moved / "b", timeout=100)  # whose ranks are new processes


@pytest.mark.parametrize("task", ["classification", "question-answering"])
@pytest.mark.end_to_end
def test_a_head_that_the_checkpoint_lacks_starts_from_the_same_values(task, tmp_path):
    zoo.build("masked-lm", "distilbert").save_pretrained(tmp_path / "model")
    settings = {"task": task, "seq_len": 8, **ESTIMATED}
    autopart.partition(tmp_path / "model", devices=1, out=tmp_path / "b", **settings)
    with pytest.warns(autopart.AutopartWarning, match="starts from random values"):
        first, second = (autopart.load(tmp_path / "b").state_dict() for _ in range(2))
    close(first, second)
    head = next(t for name, t in reversed(first.items()) if name.endswith("weight"))
    assert 0.01 < head.std() < 0.03
    if task == "question-answering":
        assert autopart.verify(tmp_path / "b", timeout=100)


@pytest.mark.parametrize("stored", ["bert.LayerNorm.weight", "LayerNorm.gamma", "tied.weight"])
@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_a_tensor_is_found_under_any_of_its_names(stored, name, save, tmp_path):
    save({stored: torch.arange(3.0)}, tmp_path / name)
    wanted = StateTensor(("bert.LayerNorm.weight", "tied.weight"), "parameter", "float32", (3,))
    assert read_tensor(Checkpoint(tmp_path), wanted, "bert").tolist() == [0, 1, 2]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(FileError, match="damaged"):
        Checkpoint(tmp_path / name)


@pytest.mark.end_to_end
def test_a_function_is_built_without_weights_even_if_it_asks_for_a_gpu(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.support import models\n"
        "def build():\n"
        "    return models.Stack().cuda(), {k: "
        "v.to('cuda:0') for k, v in models.stack_batch(2).items()}\n"
    )
    model, batch = models.Stack(), models.stack_batch(3)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    autopart.partition(
        f"{tmp_path}/mine.py:build", devices=2, out=tmp_path / "b", weights=tmp_path / "weights.pt"
    )
    assert_same_outputs(autopart.load(tmp_path / "b")(**batch), model(**batch))
    assert autopart.verify(tmp_path / "b", timeout=60).passed


def test_weights_that_the_class_ties_and_the_checkpoint_does_not(tmp_path):
    model, batch = models.t5(1).eval(), models.t5_batch(2, 6)
    settings = {"devices": 1, "seq_len": 8, "inference": True, **ESTIMATED}
    model.save_pretrained(tmp_path / "tied")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    model.save_pretrained(tmp_path / "apart")
    model.config.save_pretrained(tmp_path / "config")
    path = tmp_path / "config" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))
    for name in ("tied", "apart", "config"):
        autopart.partition(tmp_path / name, out=tmp_path / f"{name}-bundle", **settings)

    close(autopart.load(tmp_path / "apart-bundle")(**batch).loss, model(**batch).loss)
    loaded = autopart.load(tmp_path / "config-bundle", tmp_path / "apart")
    close(loaded.lm_head.weight, model.lm_head.weight)
    with pytest.raises(FileError, match=r"ties shared\.weight to lm_head\.weight"):
        autopart.load(tmp_path / "tied-bundle", tmp_path / "apart")


def test_tensors_that_transformers_renames_on_loading(tmp_path):
    model = zoo.build("image-classification", "vit")
    model.save_pretrained(tmp_path / "vit")
    assert set(Checkpoint(tmp_path / "vit")) != set(model.state_dict())
    autopart.partition(tmp_path / "vit", devices=1, out=tmp_path / "b", inference=True, **ESTIMATED)
    close(dict(autopart.load(tmp_path / "b").state_dict()), dict(model.state_dict()))
