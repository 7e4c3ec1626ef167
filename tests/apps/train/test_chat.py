"""Chats, adapters, packing and preferences, against plain Transformers and PEFT."""

import copy
import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import autopart
from autopart.errors import AutopartError
from autopart.frontend.checkpoints import Checkpoint
from tests.support import models, texts, zoo
from tests.support.parity import close
from tests.support.shared import shared_folder
from tests.support.tables import written

pytestmark = pytest.mark.end_to_end

TURNS = [texts.sentences(2 + 2 * (row % 2), seed=row) for row in range(12)]
TALKS = [
    [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(each)]
    for each in TURNS
]
PLAIN = {"dropout": False, "shuffle": False, "lr": 0.01, "lr_schedule": "constant", "batch_size": 6}


def chat_bundle(model, root, **options):
    folder = texts.bundle_of(model, "$A", root, seq_len=32, **options)
    (root / "model" / "chat_template.jinja").write_text(texts.CHAT_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def adapted():
    def make(root):
        torch.manual_seed(0)
        (config := zoo.build("causal-lm", "llama").config).update({"initializer_range": 0.2})
        chat_bundle(transformers.LlamaForCausalLM(config), root, lora=4, lora_alpha=6)

    return shared_folder("adapted-chat", make) / "b"


def first_adapter(folder):
    """Return the bundle's model as PEFT builds it, with the adapter's first values."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("model"))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")
    )
    first = {name: t for name, t in autopart.load(folder).state_dict().items() if "lora_" in name}
    assert first and not model.load_state_dict(first, strict=False).unexpected_keys
    return model.eval()


def summed_loss(model, turns):
    """Return that of the assistant's words and end tokens, and their number."""
    tokenizer, ids, labels = texts.tokenizer("$A"), [], []
    for at, text in enumerate(turns):
        ids += (own := tokenizer(f"w{at % 2} {text} </s>")["input_ids"])
        labels += [-100, *own[1:]] if at % 2 else [-100] * len(own)
    logits, labels = model(input_ids=torch.tensor([ids])).logits[0, :-1], torch.tensor(labels[1:])
    return F.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


def losses_of(model, loss_of, steps=4):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, found = torch.optim.AdamW(trained, 0.01, weight_decay=0), []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(range(step % 2 * 6, step % 2 * 6 + 6))).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        found += [loss.item(), norm.item()]
    return pytest.approx(found, rel=1e-3)


def logged(log):
    return [record[key] for record in log for key in ("loss", "grad_norm")]


def chat_loss(model, rows):
    sums, counts = zip(*(summed_loss(model, TURNS[row]) for row in rows), strict=True)
    return sum(sums) / sum(counts)


@pytest.mark.filterwarnings("ignore:The stage files lack the call")
@pytest.mark.parametrize("pack", [False, True])
def test_an_adapter_learns_the_assistants_turns(pack, adapted, tmp_path, capsys):
    data = texts.write_rows(tmp_path / "a.jsonl", messages=TALKS, source=["some set"] * 12)
    options = {"steps": 4, "pack": pack, "merge": pack, "eval_data": data, **PLAIN}
    log, model = (
        texts.train(adapted, data, out := tmp_path / "out", **options),
        first_adapter(adapted),
    )
    assert logged(log) == losses_of(model, lambda rows: chat_loss(model, rows))
    assert log[-1]["eval_perplexity"] == pytest.approx(
        chat_loss(model, range(12)).exp().item(), 1e-3
    )
    shown = capsys.readouterr().out
    assert "Columns ignored: source" in shown and f"w1[[{TURNS[0][1]} </s>]]" in shown

    kind = transformers.AutoModelForCausalLM if pack else peft.AutoPeftModelForCausalLM
    assert (out / "adapter_config.json").exists() != pack
    tuned = kind.from_pretrained(out).eval()
    assert chat_loss(tuned, range(12)).item() == pytest.approx(log[-1]["eval_loss"], 1e-4)
    ids = torch.tensor([[5, 6, 7]])
    close(
        autopart.load(adapted, out)(input_ids=ids, attention_mask=ids * 0 + 1).logits,
        tuned(ids).logits,
    )


def test_the_answer_of_an_adapter_on_other_weights(adapted, tmp_path):
    shutil.copytree(adapted.with_name("model"), other := tmp_path / "other")
    (base := transformers.AutoModelForCausalLM.from_pretrained(other)).lm_head.weight.data.neg_()
    base.save_pretrained(other)
    data = texts.write_rows(tmp_path / "a.jsonl", messages=TALKS[:3])
    texts.train(adapted, data, out := tmp_path / "out", weights=other, steps=2, **PLAIN)
    tuned, tokenizer = (
        peft.PeftModel.from_pretrained(base, out),
        transformers.AutoTokenizer.from_pretrained(out),
    )
    expected = []
    for talk in TALKS[:3]:
        ids = torch.tensor(
            [tokenizer.apply_chat_template(talk[:-1], add_generation_prompt=True)["input_ids"]]
        )
        made = tuned.generate(input_ids=ids, max_new_tokens=4)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(made, skip_special_tokens=True))
    assert texts.run(adapted, data, weights=out, max_new_tokens=4) == expected

    config = json.loads((out / "adapter_config.json").read_text())
    (out / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 32}))
    with pytest.raises(AutopartError, match="has lora_alpha 32, and the bundle's has 6"):
        autopart.load(adapted, out)
    with pytest.raises(AutopartError, match="holds an adapter, and this bundle has none"):
        autopart.load(texts.causal_bundle(), out)


def test_preferences_also_after_a_resume(adapted, tmp_path):
    asked, better, worse = (texts.sentences(12, seed) for seed in (1, 2, 3))
    data = texts.write_rows(tmp_path / "a.jsonl", prompt=asked, chosen=better, rejected=worse)
    options = {"chat": True, "beta": 0.3, "save_every": 2, "eval_data": data, **PLAIN}
    texts.train(adapted, data, out := tmp_path / "out", steps=2, **options)
    log = texts.train(adapted, data, out, steps=4, resume=True)
    reference = copy.deepcopy(model := first_adapter(adapted)).requires_grad_(False)

    def margins(rows):
        def gain(turns):
            return summed_loss(reference, turns)[0] - summed_loss(model, turns)[0]

        each = [gain([asked[row], better[row]]) - gain([asked[row], worse[row]]) for row in rows]
        return 0.3 * torch.stack(each)

    assert logged(log) == losses_of(model, lambda rows: -F.logsigmoid(margins(rows)).mean())
    assert log[-1]["eval_margin"] == pytest.approx(margins(range(12)).mean().item(), 1e-3)
    with pytest.raises(AutopartError, match="--pack is for a causal model's own loss"):
        texts.train(adapted, data, tmp_path / "other", pack=True)


@pytest.mark.filterwarnings("error")
def test_packing_that_was_captured_fills_the_rows_of_two_replicas(tmp_path):
    model = models.gpt2(1).eval()
    folder = chat_bundle(model, tmp_path, pack=True, replicas=2)
    data = texts.write_rows(tmp_path / "a.jsonl", text=texts.sentences(60))
    filled = texts.train(folder, data, tmp_path / "filled", pack=True, dropout=False)[0]
    assert 0.75 < filled["tokens"] / (4 * 32) <= 1
    data = texts.write_rows(tmp_path / "b.jsonl", messages=TALKS)
    log = texts.train(folder, data, tmp_path / "out", steps=4, pack=True, **PLAIN)
    assert logged(log) == losses_of(model, lambda rows: chat_loss(model, rows))


def test_a_model_whose_packed_texts_would_see_each_other_is_refused(tmp_path):
    config = transformers.BloomConfig(
        vocab_size=40, hidden_size=16, n_layer=1, initializer_range=0.3
    )
    folder = chat_bundle(transformers.BloomForCausalLM(config), tmp_path, devices=1, pack=True)
    data = texts.write_rows(tmp_path / "a.jsonl", messages=TALKS)
    with pytest.raises(AutopartError, match="does not keep packed texts apart"):
        texts.train(folder, data, tmp_path / "out", pack=True)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "bfloat16"), ("mixtral", "float32")])
def test_merging_transposed_and_tied_weights_and_beside_fused_ones(name, dtype, tmp_path):
    original = models.gpt2(1) if name == "gpt2" else zoo.build("causal-lm", name)
    folder = chat_bundle(original, tmp_path, lora=2, dtype=dtype)
    data = texts.write_rows(tmp_path / "a.jsonl", messages=TALKS)
    texts.train(folder, data, out := tmp_path / "out", steps=2, merge=True, **PLAIN)
    assert Checkpoint(out).keys() == Checkpoint(tmp_path / "model").keys()
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=dtype)
    before = copy.deepcopy(base.state_dict())
    expected = peft.PeftModel.from_pretrained(base, out / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), expected
    )
    assert any(not before[key].equal(expected[key]) for key in before)


def test_verify_gives_both_factors_a_gradient(adapted):
    assert autopart.verify(adapted).passed


def test_a_long_chat_keeps_something_to_learn_and_a_dry_run_writes_nothing(
    adapted, tmp_path, capsys
):
    talk = [{"role": "user", "content": "w2 " * 50 + "w3"}, {"role": "assistant", "content": "w4"}]
    data = written(
        tmp_path, "a.jsonl", [{"messages": talk}, {"messages": []}, {"messages": talk[:1]}]
    )
    with pytest.raises(AutopartError, match="line 3: this has no turn of the assistant"):
        autopart.train(adapted, data, tmp_path / "out", dry_run=True)
    autopart.train(adapted, data, tmp_path / "out", dry_run=True, skip_bad_rows=True)
    shown = capsys.readouterr().out
    for words in ("1 empty row (line 2)", "1 bad row", "Cut to 32 tokens", "w3 </s> w1[[w4 </s>]]"):
        assert words in shown
    assert list(tmp_path.iterdir()) == [data]
