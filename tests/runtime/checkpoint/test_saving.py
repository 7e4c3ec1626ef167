import copy
import json
import shutil

import peft
import pytest
import torch

import autopart
from autopart.errors import FileError, InputError
from autopart.frontend.checkpoints import Checkpoint
from autopart.ir import files
from autopart.runtime.checkpoint import shards
from tests.support import models, zoo
from tests.support.parity import assert_ranks_hold, close, split
from tests.support.ranks import on_ranks
from tests.support.shared import split_shared

CUTS = ["blocks.1", "blocks.2", "blocks.3"]


def weights(holder):
    return {name: parameter.detach().clone() for name, parameter in holder.named_parameters()}


def adamw(pipe):
    groups = [[p for p in pipe.parameters() if p.dim() == axes] for axes in (1, 2)]
    return torch.optim.AdamW([{"params": groups[0], "lr": 0.03}, {"params": groups[1]}], lr=0.01)


def steps(pipe, optimizer, seeds):
    for seed in seeds:
        pipe.zero_grad()
        pipe.step(models.stack_batch(8, seed=seed))
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.8
    return weights(pipe)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run with two stages on each rank, saved after two of its four steps."""
    root, model = tmp_path_factory.mktemp("saved"), models.Stack(tied=True).double()
    plan = split_shared(
        model, models.stack_batch(2), root / "b", cut_before=CUTS, schedule="interleaved"
    )
    assert plan.placement == [0, 1, 0, 1]

    def work(pipe):
        halfway = steps(pipe, optimizer := adamw(pipe), range(2))
        pipe.save(root / "checkpoint", optimizer, extra={"step": 2})
        return halfway, steps(pipe, optimizer, range(2, 4))

    ranks = on_ranks(root / "b", model.state_dict(), work)
    return root, model, *(ranks[0][when] | ranks[1][when] for when in range(2))


@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 3}, {"devices": 4, "replicas": 2}])
def test_a_run_resumes_under_another_split(options, saved, tmp_path):
    root, model, _, final = saved
    split_shared(model, models.stack_batch(2), tmp_path / "b", **options)

    def work(pipe):
        optimizer = adamw(pipe)
        assert pipe.restore(root / "checkpoint", optimizer) == {"step": 2}
        return steps(pipe, optimizer, range(2, 4))

    assert_ranks_hold(on_ranks(tmp_path / "b", model.state_dict(), work), final)


def test_a_checkpoint_serves_as_weights(saved):
    root, _, halfway, _ = saved
    close(weights(autopart.load(root / "b", root / "checkpoint")), halfway)


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(saved, tmp_path, monkeypatch):
    """The folder is copied as it is before each write is made final, and each copy is resumed."""
    root, model, _, final = saved
    path, left = shutil.copytree(root / "checkpoint", tmp_path / "checkpoint"), []
    split_shared(model, models.stack_batch(2), tmp_path / "b", 1)

    def resumed(pipe, path, until):
        optimizer = adamw(pipe)
        done = pipe.restore(path, optimizer)["step"]
        return done, optimizer, steps(pipe, optimizer, range(done, until))

    def copy_folder(_):
        left.append(shutil.copytree(path, tmp_path / str(len(left))))

    for module in (files, shards):
        monkeypatch.setattr(module, "sync", copy_folder)
    first = model.state_dict()
    on_ranks(tmp_path / "b", first, lambda p: p.save(path, resumed(p, path, 3)[1], {"step": 3}))
    assert len(list(path.iterdir())) == 2
    found = on_ranks(tmp_path / "b", first, lambda p: [resumed(p, each, 4) for each in left])[0]
    assert [done for done, *_ in found] == [2] * 9 + [3]
    for *_, ended in found:
        close(ended, final)


@pytest.mark.parametrize(
    ("other", "optimizer", "message"),
    [
        (models.Stack(3, tied=True), adamw, "this model has no blocks.3"),
        (models.Stack(5, tied=True), adamw, "no tensor blocks.4"),
        (models.Stack(width=4, tied=True), adamw, r"has the shape \[40, 8\]"),
        (None, lambda pipe: torch.optim.SGD(pipe.parameters()), "is AdamW, and this is SGD"),
        (None, lambda pipe: torch.optim.AdamW(pipe.parameters()), "different optimizer settings"),
    ],
)
def test_a_checkpoint_that_does_not_suit_changes_nothing(
    other, optimizer, message, saved, tmp_path
):
    root, model, *_ = saved
    split_shared(model := other or model, models.stack_batch(2), tmp_path / "b")

    def work(pipe):
        with pytest.raises(autopart.AutopartError, match=message):
            pipe.restore(root / "checkpoint", optimizer(pipe))
        return weights(pipe)

    assert_ranks_hold(on_ranks(tmp_path / "b", model.state_dict(), work), weights(model))


def test_what_cannot_be_saved_is_refused_on_every_rank(saved, tmp_path):
    root, model, *_ = saved
    (tmp_path / "checkpoint.json").write_text("{}")

    def work(pipe):
        with pytest.raises(FileError, match="is not a checkpoint"):
            pipe.save(tmp_path)
        with pytest.raises(InputError, match=r"extra\[1\] is a Tensor"):
            pipe.save(tmp_path / "new", extra={1: torch.ones(1)})
        with pytest.raises(FileError, match="all hosts share"):
            pipe.save_pretrained(tmp_path / f"host{pipe.rank}")

    on_ranks(root / "b", model.state_dict(), work)


def test_any_schedulers_state_comes_back_as_it_was(saved, tmp_path):
    root, model, *_ = saved

    def work(pipe):
        optimizer, kinds = adamw(pipe), torch.optim.lr_scheduler
        schedulers = kinds.MultiStepLR(optimizer, [3, 3, 5]), kinds.ReduceLROnPlateau(optimizer)
        extra = {"$dict": {(1, 2): None}, "states": tuple(s.state_dict() for s in schedulers)}
        pipe.save(tmp_path, optimizer, extra)
        assert repr(pipe.restore(tmp_path, optimizer)) == repr(extra)
        with pytest.raises(InputError, match="not a dict"):
            pipe.save(tmp_path, extra)

    on_ranks(root / "b", model.state_dict(), work)


def test_a_plain_models_weights_load_under_all_their_names(saved, tmp_path):
    root, model, *_ = saved
    (tmp_path / "model-best-of-3.safetensors").touch()
    for _ in range(2):  # the second replaces the first
        on_ranks(root / "b", model.state_dict(), lambda pipe: pipe.save_pretrained(tmp_path))
    close(dict(Checkpoint(tmp_path)), dict(model.state_dict()))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("task", "model_type"),
    [("seq2seq-lm", "t5"), ("causal-lm", "mixtral"), ("image-classification", "vit")],
)
def test_transformers_checkpoints_are_read_and_written_as_it_does(task, model_type, tmp_path):
    config = zoo.build(task, model_type).config
    config.num_hidden_layers = config.num_decoder_layers = 1
    model = zoo.HEADS[task].from_config(config)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    zoo.HEADS[task].from_config(model.config).save_pretrained(tmp_path / "ours")  # to be replaced
    split(model, zoo.batch(task, 2, 8, 0), tmp_path / "b", inference=True)
    on_ranks(tmp_path / "b", tmp_path / "theirs", lambda p: p.save_pretrained(tmp_path / "ours"))
    close(dict(Checkpoint(tmp_path / "ours")), dict(Checkpoint(tmp_path / "theirs")))
    loaded, report = zoo.HEADS[task].from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    close(loaded.state_dict(), model.state_dict())

    if model_type == "mixtral":
        index = json.loads((path := tmp_path / "theirs/model.safetensors.index.json").read_text())
        del index["weight_map"][lost := "model.layers.0.block_sparse_moe.experts.2.w2.weight"]
        path.write_text(json.dumps(index))
        with pytest.raises(FileError, match=lost):
            on_ranks(tmp_path / "b", tmp_path / "theirs", lambda pipe: None)


def test_lora_behind_a_frozen_stage_trains_and_saves_as_an_adapter(tmp_path):
    base, batch = models.llama(2), models.tokens(4, 8)
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], layers_to_transform=[1])
    model = peft.get_peft_model(copy.deepcopy(base), settings).eval()
    cuts = {"cut_before": ["base_model.model.model.layers.1"], "schedule": "1f1b"}
    torch.save(model.state_dict(), tmp_path / "first.pt")
    split(model, models.tokens(2, 8), tmp_path / "b", weights=tmp_path / "first.pt", **cuts)

    def train(holder, step):
        optimizer = torch.optim.SGD([{"params": holder.parameters()}], 100.0)
        step(batch)
        optimizer.step()
        return optimizer

    def work(pipe):
        assert any(p.requires_grad for p in pipe.parameters()) == (pipe.rank == 1)
        pipe.save(tmp_path / "checkpoint", optimizer := train(pipe, pipe.step))
        pipe.restore(tmp_path / "checkpoint", optimizer)
        pipe.save_pretrained(tmp_path / "adapter")

    on_ranks(tmp_path / "b", model.state_dict(), work)
    train(model, lambda batch: model(**batch).loss.backward())
    assert not torch.allclose(model(**batch).loss, base(**batch).loss)
    close(weights(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), weights(model))
    close(weights(autopart.load(tmp_path / "b", tmp_path / "adapter")), weights(model))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_that_is_tied_otherwise_than_its_class_would(is_tied, tmp_path):
    model, batch = (models.llama(1) if is_tied else models.t5(1)).eval(), models.tokens(2, 6)
    embedding = model.get_input_embeddings().weight
    model.lm_head.weight = embedding if is_tied else torch.nn.Parameter(torch.randn_like(embedding))
    split(model, batch, tmp_path / "b", inference=True)
    on_ranks(tmp_path / "b", model.state_dict(), lambda p: p.save_pretrained(tmp_path / "out"))
    loaded = type(model).from_pretrained(tmp_path / "out")
    close(loaded(**batch).loss, model(**batch).loss)
