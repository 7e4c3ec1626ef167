"""`train` and `run` against plain Transformers, with ranks as threads."""

import json

import pytest
import torch
import transformers

import autopart
from autopart.errors import AutopartError
from tests.support import models, texts, zoo
from tests.support.parity import close, split

pytestmark = pytest.mark.end_to_end

SOURCES, TARGETS = texts.sentences(10), texts.sentences(10, seed=1)
PLAIN = {"dropout": False, "shuffle": False, "lr": 0.01, "steps": 6, "warmup_steps": 2}


def unsplit_losses(model, batch_of):
    """What PLAIN asks for, in batches of 4, 4 and 2 rows."""
    optimizer, losses = torch.optim.AdamW(model.eval().parameters(), weight_decay=0), []
    for step, rate in enumerate((0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss := model(**batch_of(slice(step % 3 * 4, step % 3 * 4 + 4))).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return pytest.approx(losses, rel=1e-3)


def generated(model, tokenizer, prompts, most):
    found = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        tokens = model.generate(ids, max_new_tokens=most, do_sample=False, num_beams=1)[0]
        new = tokens if model.config.is_encoder_decoder else tokens[ids.shape[1] :]
        found.append(tokenizer.decode(new, skip_special_tokens=True))
    return found


def test_sequence_to_sequence(tmp_path):
    model, tokenizer = models.t5(1), texts.tokenizer("$A </s>")
    model.generation_config.update(eos_token_id=2, no_repeat_ngram_size=2, min_length=3)
    folder = texts.bundle_of(model, "$A </s>", tmp_path)
    data = texts.write_rows(tmp_path / "a.jsonl", source=SOURCES, target=TARGETS)
    log = texts.train(folder, data, tmp_path / "out", eval_data=data, **PLAIN)

    def batch_of(rows):
        batch = tokenizer(
            SOURCES[rows], text_target=TARGETS[rows], padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == 0] = -100
        return {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}

    assert [record["loss"] for record in log] == unsplit_losses(model, batch_of)
    assert [record["step"] for record in log if "eval_loss" in record] == [3, 6]
    tuned = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert log[-1]["eval_loss"] == pytest.approx(tuned(**batch_of(slice(10))).loss.item(), 1e-5)
    expected = generated(
        tuned, transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), SOURCES, 5
    )
    assert len(set(expected)) > 1
    assert texts.run(folder, data, weights=tmp_path / "out", max_new_tokens=5) == expected


def test_an_adapter_of_t5_learns_squad_and_glue_as_text(tmp_path):
    torch.manual_seed(0)
    (model := models.t5(1)).generation_config.update(eos_token_id=2)
    folder = texts.bundle_of(model, "$A </s>", tmp_path, lora=4, target_len=4)
    tokenizer, words = texts.tokenizer("$A </s>"), [f"w{row % 2}" for row in range(10)]
    answers = [{"text": [word, "w9"]} for word in words]
    cases = {
        "exact_match": (
            {"question": SOURCES, "context": TARGETS, "answers": answers},
            "question: {} context: {}",
        ),
        "accuracy": (
            {"sentence1": SOURCES, "sentence2": TARGETS, "label": words},
            "sentence1: {} sentence2: {}",
        ),
    }
    for score, (columns, form) in cases.items():
        data, out = texts.write_rows(tmp_path / "a.jsonl", **columns), tmp_path / score
        options = {"steps": 25, "lr": 0.03, "batch_size": 10, "dropout": False, "eval_every": 25}
        last = texts.train(folder, data, out, eval_data=data, merge=True, **options)[-1]
        tuned = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
        found = generated(tuned, tokenizer, list(map(form.format, SOURCES, TARGETS)), 4)
        assert last[f"eval_{score}"] == sum(map(str.__eq__, found, words)) / 10 > 0


@pytest.fixture(scope="module")
def causal():
    folder = texts.causal_bundle()
    return folder, folder.with_name("model")


@pytest.mark.parametrize("has_target", [False, True])
def test_causal(has_target, causal, tmp_path):
    folder, original = causal
    model, tokenizer = transformers.GPT2LMHeadModel.from_pretrained(original), texts.tokenizer("$A")
    (data := tmp_path / "a.txt").write_text("\n".join(SOURCES))
    if has_target:
        data = texts.write_rows(tmp_path / "a.jsonl", prompt=SOURCES, completion=TARGETS)
    expected = generated(model, tokenizer, SOURCES, 8)
    assert texts.run(folder, data, max_new_tokens=8, batch_size=3) == expected

    def batch_of(rows):
        pairs = zip(SOURCES[rows], TARGETS[rows], strict=True)
        whole = [f"{source} {target if has_target else ''} </s>" for source, target in pairs]
        batch = tokenizer(whole, padding=True, return_tensors="pt", return_token_type_ids=False)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, source in enumerate(SOURCES[rows] if has_target else ()):
            labels[row, : len(source.split())] = -100
        return {**batch, "labels": labels}

    log = texts.train(folder, data, tmp_path / "out", **PLAIN)
    assert [record["loss"] for record in log] == unsplit_losses(model, batch_of)


def test_classification_of_pairs_with_a_new_head(tmp_path):
    template, names = "<s> $A </s>", ["maybe", "no", "yes"]
    (config := zoo.build("masked-lm", "bert").config).initializer_range = 0.2
    config.num_hidden_layers = 1
    options = {"task": "classification", "num_labels": 3}
    folder = texts.bundle_of(transformers.BertForMaskedLM(config), template, tmp_path, **options)
    classes, columns = torch.arange(1, 11) % 3, {"input_columns": ["first", "second"]}
    labels = [names[index] for index in classes]
    data = texts.write_rows(tmp_path / "a.jsonl", first=SOURCES, second=TARGETS, label=labels)
    with pytest.warns(match="starts from random values"):
        first = autopart.load(folder).state_dict()
        log = texts.train(
            folder, data, tmp_path / "out", eval_data=data, save_every=6, **PLAIN, **columns
        )

    def batch_of(rows):
        pairs = SOURCES[rows], TARGETS[rows]
        batch = texts.tokenizer(template)(*pairs, padding=True, return_tensors="pt")
        return {**batch, "labels": classes[rows]}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    best = model(**batch_of(slice(10))).logits.argmax(-1)
    assert log[-1]["eval_accuracy"] == (best == classes).sum().item() / 10
    expected = [model.config.id2label[index] for index in best.tolist()]
    scores = model(**batch_of(slice(10))).logits.softmax(-1).amax(-1).tolist()
    for weights in ("out", "out/checkpoint"):
        assert texts.run(folder, data, weights=tmp_path / weights, **columns) == expected
        found = [row["score"] for row in texts.read_rows(tmp_path / "predictions.jsonl")]
        assert found == pytest.approx(scores, abs=2e-6)
    assert list(model.config.id2label.values()) == names
    model.load_state_dict(first)
    assert [record["loss"] for record in log] == unsplit_losses(model, batch_of)

    texts.write_rows(data, text=SOURCES[:4], label=[*names, "never"])
    with pytest.raises(AutopartError, match="line 4: the label 'never' makes 4 classes"):
        texts.train(folder, data, tmp_path / "other")


def test_masked_words_are_learned_from_scratch_in_bfloat16(tmp_path):
    (config := zoo.build("masked-lm", "distilbert").config).n_layers = 1
    model = transformers.DistilBertForMaskedLM(config)
    folder = texts.bundle_of(model, "<s> $A </s>", tmp_path, dtype="bfloat16")
    (data := tmp_path / "a.txt").write_text("w1 w2 w3\n" * 8)
    options = {"steps": 60, "lr": 0.01, "batch_size": 8, "dropout": False, "from_scratch": True}
    texts.train(folder, data, tmp_path / "out", **options)
    data.write_text("w1 <mask> w3\n<mask> w2 w3\n")
    assert texts.run(folder, data, weights=tmp_path / "out") == ["w1 w2 w3"] * 2


def test_mistakes_lose_nothing(causal, tmp_path):
    folder, out = causal[0], tmp_path / "out"
    data = texts.write_rows(tmp_path / "a.jsonl", text=[*SOURCES, "w1 " * 40])
    with pytest.warns(match="line 11 is cut"):
        log = texts.train(folder, data, out, save_every=2, shuffle=False)
    assert [record.get("cut_rows") for record in log] == [None, None, 1]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for given, message in (
        ({"out": out}, "Add --resume"),
        ({"out": out, "resume": True, "batch_size": 3}, "started with --batch-size 4"),
        ({"out": out, "resume": True, "steps": 2}, "past 2"),
        ({"out": tmp_path}, "already holds a.jsonl"),
        ({"out": tmp_path / "new", "max_length": 99}, "the model's 32 positions"),
        ({"out": tmp_path / "new", "tokenizer": folder}, "Found no tokenizer"),
    ):
        with pytest.raises(AutopartError, match=message):
            texts.train(folder, data, **given)
    with pytest.raises(AutopartError, match="line 11: this has 40 tokens"):
        texts.run(folder, data)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    with pytest.raises(AutopartError, match="before the weights are spoilt"):
        texts.train(folder, data, tmp_path / "new", lr=1e30, steps=9, max_length=32)


def test_the_weights_own_tokenizer_and_settings_hold_also_after_a_resume(causal, tmp_path):
    folder, weights = causal[0], tmp_path / "weights"
    model, tokenizer = models.gpt2(1).eval(), texts.tokenizer("<s> $A")
    model.generation_config.update(no_repeat_ngram_size=1)
    for part in (model, tokenizer):
        part.save_pretrained(weights)
    data = texts.write_rows(tmp_path / "a.jsonl", text=SOURCES)
    ends = [" ".join(source.split()[-3:]) for source in SOURCES]
    with pytest.warns(match="cut to --max-length"):
        found = texts.run(folder, data, weights=weights, max_new_tokens=4, max_length=4)
    assert found == generated(model, tokenizer, ends, 4)

    given = {"weights": weights, "save_every": 2, "eval_data": data, "dropout": False}
    whole = texts.train(folder, data, tmp_path / "whole", steps=4, lr_schedule="constant", **given)
    texts.train(folder, data, out := tmp_path / "out", steps=2, lr_schedule="constant", **given)
    resumed = texts.train(folder, data, out, steps=4, resume=True)
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]
    assert resumed[-1]["eval_loss"] == whole[-1]["eval_loss"]
    stored = json.loads((out / "checkpoint" / "checkpoint.json").read_text())["extra"]
    assert stored["step"] == 4
    assert (stored["reading"]["tokenizer"], stored["keeping"]["save_every"]) == (str(weights), 2)
    assert transformers.GenerationConfig.from_pretrained(out).no_repeat_ngram_size == 1

    tokenizer.add_tokens([f"new{number}" for number in range(9)])
    tokenizer.save_pretrained(weights)
    texts.write_rows(data, text=["w1 new1", "w2 new8"])
    with pytest.raises(AutopartError, match="line 2: the tokenizer gives the token 43"):
        texts.train(folder, data, tmp_path / "other", weights=weights)


def test_a_decoder_without_a_pad_token_classifies_padded_rows(tmp_path):
    with pytest.warns(match="no pad token"):
        options = {"task": "classification", "microbatch_size": 1}
        folder = texts.bundle_of(models.gpt2(1), "$A", tmp_path, 1, **options)
    data = texts.write_rows(tmp_path / "a.jsonl", text=SOURCES, label=[0, 1] * 5)
    with pytest.warns(match="starts from random values"):
        log = texts.train(folder, data, tmp_path / "out", eval_data=data)
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    rows = [torch.tensor([texts.tokenizer("$A")(source)["input_ids"]]) for source in SOURCES]
    losses = [tuned(ids, labels=torch.tensor([row % 2])).loss for row, ids in enumerate(rows)]
    close(torch.stack(losses).mean().item(), log[-1]["eval_loss"])


def test_padding_that_the_model_would_read_is_refused(tmp_path):
    batch = models.t5_batch(2, 6)
    del batch["attention_mask"]
    split(models.t5(1), batch, tmp_path / "b", 1, inference=True)
    texts.tokenizer("$A").save_pretrained(tmp_path / "words")
    data = texts.write_rows(tmp_path / "a.jsonl", text=SOURCES)
    with pytest.raises(AutopartError, match="takes no attention_mask"):
        texts.run(tmp_path / "b", data, tokenizer=tmp_path / "words")


def test_float16_says_what_it_skips_and_then_learns(tmp_path):
    model = models.gpt2(1)
    model.transformer.ln_f.weight.data *= 30
    data = texts.write_rows(tmp_path / "a.jsonl", text=SOURCES[:4])
    for optimizer in ("adafactor", "sgd"):
        options = {"dtype": "float16", "optimizer": optimizer, "cache_graph": True}
        folder = texts.bundle_of(model, "$A", tmp_path, **options)
        with pytest.warns(match="of 20 steps overflowed"):
            log = texts.train(folder, data, tmp_path / optimizer, steps=20, dropout=False)
        assert (log[0]["skipped"], log[1]["loss_scale"]) == (True, 2**14), optimizer
        assert log[-1]["loss"] < 0.9 * log[0]["loss"], optimizer
