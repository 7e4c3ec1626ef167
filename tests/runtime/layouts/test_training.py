"""Updates, precision and checkpoints under each layout, on real gloo ranks."""

import copy
import functools

import pytest
import torch
import transformers

import autopart
from autopart.errors import InputError
from autopart.runtime.loading.slices import local_of
from tests.support import models, texts
from tests.support import own_layers as own
from tests.support.on_gloo import on_gloo
from tests.support.own_layers import Language, words_batch
from tests.support.parity import close, reference, split
from tests.support.processes import AUTOPART, finished
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.end_to_end

LAYOUTS = {
    "pipeline": {},
    "tensor": {"tensor_parallel": 2},
    "full": {"shard": "full"},
    "vocabulary": {"split_vocabulary": True},
    "optimizer": {"shard": "optimizer"},
}


def bundles(model, batch, root, **options):
    for name, layout in LAYOUTS.items():
        split(model, batch, root / name, **layout, **options)
    return {name: root / name for name in LAYOUTS}


def adamw(holder):
    return torch.optim.AdamW(holder.parameters(), lr=0.01)


def relay(folders, weights, checkpoint, is_mixed, transport):
    """Each layout takes one step, and hands over to the next through a checkpoint."""
    for number, folder in enumerate(folders):
        pipe = autopart.Pipeline(folder, weights, transport=transport).eval()
        optimizer = autopart.MixedPrecision(pipe, adamw(pipe)) if is_mixed else adamw(pipe)
        if number:
            assert pipe.restore(checkpoint, optimizer) == number
        pipe.step(words_batch(4, 7, number))
        pipe.clip_grad_norm_(0.1)
        optimizer.step()
        pipe.save(checkpoint, optimizer, extra=number + 1)
    return dict(pipe.full_parameters())


def trained(model, steps):
    model = copy.deepcopy(model).eval()
    optimizer = adamw(model)
    for number in range(steps):
        model.zero_grad()
        model(**words_batch(4, 7, number))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return {name: each.detach() for name, each in model.named_parameters()}


def test_a_run_goes_on_under_each_other_layout(tmp_path):
    model = Language(own.Fused, own.Gated, own.Sliced, tied=True).double()
    folders = list(bundles(model, words_batch(2, 8), tmp_path).values())
    orders = {"there": [*folders, folders[0]], "back": [folders[0], *folders[::-1]]}
    works = {
        name: functools.partial(relay, order, model.state_dict(), tmp_path / name, False)
        for name, order in orders.items()
    }
    for by_rank in on_gloo(2, works, tmp_path).values():
        close(by_rank, [trained(model, 6)] * 2)

    def on_three(pipe):
        pipe.restore(tmp_path / "back")
        return dict(pipe.full_parameters())

    split(model, words_batch(2, 8), tmp_path / "three", 3, split_vocabulary=True)
    close(on_ranks(tmp_path / "three", model.state_dict(), on_three), [trained(model, 6)] * 3)


def small_updates(folders, weights, checkpoint, transport):
    """Each update is too small for the weights' own dtype, so only master copies keep it."""
    found = []
    for number, folder in enumerate(folders):
        pipe = autopart.Pipeline(folder, weights, transport=transport).eval()
        optimizer = autopart.MixedPrecision(pipe, torch.optim.SGD(pipe.parameters(), lr=1e-3))
        pipe.loss_scale = 64.0 if pipe.plan.needs_loss_scale else 1.0
        if number:
            pipe.restore(checkpoint, optimizer)
        pipe.step(words_batch(4, 7))
        found.append({name: each / pipe.loss_scale for name, each in pipe.full_gradients()})
        assert optimizer.step()
        pipe.save(checkpoint, optimizer)
    return found, dict(pipe.full_parameters())


def assert_near(found, expected, share):
    def joined(tensors):
        return torch.cat([tensors[name].float().flatten() for name in expected])

    assert (joined(found) - joined(expected)).norm() < share * joined(expected).norm()


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "autocast"])
def test_half_precision_keeps_its_master_copies_across_layouts(kind, tmp_path):
    model = Language(own.Fused, own.Gated, tied=True)
    model = model if kind == "autocast" else model.to(getattr(torch, kind))
    options = {"autocast": "bfloat16"} if kind == "autocast" else {}
    folders = bundles(model, words_batch(2, 8), tmp_path, **options).values()
    work = functools.partial(small_updates, list(folders), model.state_dict(), tmp_path / "saved")
    exact = copy.deepcopy(model).float()
    expected = reference(exact, words_batch(4, 7), training=False)[2]
    for gradients, weights in on_gloo(2, {kind: work}, tmp_path)[kind]:
        for each in gradients:
            assert_near(each, expected, 0.05)
        moved = {name: start - weights[name] for name, start in exact.named_parameters()}
        assert_near(moved, {name: 1e-3 * sum(g[name] for g in gradients) for name in moved}, 0.01)


def holdings(folder, out, transport):
    pipe = autopart.Pipeline(folder, transport=transport)
    optimizer = adamw(pipe)
    pipe.step(models.tokens(4, 8))
    optimizer.step()
    pipe.save_pretrained(out)
    moments = sum(local_of(each["exp_avg"]).numel() for each in optimizer.state.values())
    return moments, dict(pipe.full_parameters())


def hooked(folder, transport):
    pipe = autopart.Pipeline(folder, transport=transport)
    next(pipe.parameters()).register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(InputError, match="gradient hook, which would not be called under --shard"):
        pipe.step(models.tokens(4, 8))


def test_each_rank_keeps_its_share_and_the_saved_model_is_plain(tmp_path):
    (model := models.gpt2()).save_pretrained(tmp_path / "model")
    folders = bundles(tmp_path / "model", None, tmp_path, seq_len=8)
    works = {n: functools.partial(holdings, f, tmp_path / f"{n}-out") for n, f in folders.items()}
    found = on_gloo(2, works | {"hook": functools.partial(hooked, folders["full"])}, tmp_path)
    for name in folders:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-out")
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert not torch.equal(loaded.lm_head.weight, model.lm_head.weight)
        close(dict(loaded.named_parameters()), found[name][0][1])
    total = model.num_parameters()
    assert [moments for moments, _ in (*found["full"], *found["optimizer"])] == [total / 2] * 4
    assert sum(moments for moments, _ in found["vocabulary"]) == total
    halved = sum(p.numel() for n, p in model.named_parameters() if "c_" in n and "j.bias" not in n)
    assert found["tensor"][0][0] == total - halved / 2


def test_the_commands_run_a_bundle_with_all_kinds(tmp_path):
    layout = {"tensor_parallel": 2, "shard": "full", "microbatch_size": 1}
    bundle = texts.bundle_of(models.gpt2(), "$A", tmp_path, 4, **layout)
    data = texts.write_rows(tmp_path / "a.jsonl", text=texts.sentences(3))
    for arguments, printed in (
        (["verify"], "PASSED"),
        (["bench", "--steps", 1], "Peak"),
        (["train", "--data", data, "--steps", 30, "--lr", 0.01, "-o", tmp_path / "out"], ""),
        (["run", "--data", data, "--max-new-tokens", 2], "prediction"),
    ):
        status, shown, err = finished(*AUTOPART, arguments[0], bundle, *arguments[1:])
        assert (status, printed in shown) == (0, True), shown + err
    losses = [row["loss"] for row in texts.read_rows(tmp_path / "out" / "log.jsonl")]
    assert sum(losses[-5:]) < sum(losses[:5]) / 2
