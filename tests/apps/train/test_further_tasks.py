"""Questions, tags, images and speech, against plain Transformers."""

import random

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import autopart
from autopart.errors import AutopartError
from tests.support import generating, texts, zoo
from tests.support.parity import ESTIMATED

pytestmark = [pytest.mark.end_to_end, pytest.mark.filterwarnings("ignore:.*from random values")]

TEMPLATE = "<s> $A </s>"
QUICKLY = {"dropout": False, "lr": 0.01, "warmup_steps": 3}


def bert(root, **options):
    torch.manual_seed(0)
    (config := zoo.build("masked-lm", "bert").config).update({"num_hidden_layers": 1})
    return texts.bundle_of(transformers.BertForMaskedLM(config), TEMPLATE, root, **options)


def test_an_answer_is_found_in_any_window_of_a_long_context(tmp_path):
    folder, draw, contexts, answers = (
        bert(tmp_path, task="question-answering"),
        random.Random(0),
        [],
        [],
    )
    for row in range(16):
        words, at = draw.choices(texts.WORDS[10:], k=30), row * 2 - 2
        words[at : at + 2] = ["w1", "w2"] if row else []
        contexts.append(" ".join(words))
        found = [contexts[-1].index("w1 w2")] if row else []
        answers.append({"text": ["w1 w2"] * len(found), "answer_start": found})
    data = texts.write_rows(
        tmp_path / "a.jsonl", question=["w5"] * 16, context=contexts, answers=answers
    )
    log = texts.train(
        folder, data, out := tmp_path / "out", eval_data=data, epochs=8, eval_every=99, **QUICKLY
    )
    assert (log[-1]["eval_exact_match"], log[-1]["eval_f1"], log[0]["targets"] > 8) == (1, 1, True)
    assert texts.run(folder, data, weights=out) == ["", *["w1 w2"] * 15]
    starts = [row["start"] for row in texts.read_rows(tmp_path / "predictions.jsonl")[1:]]
    assert starts == [each["answer_start"][0] for each in answers[1:]]

    texts.write_rows(
        data, question=["w5", "w6 w7"], context=["w3 w4 w8", "w9"], answer=["w4 w8", "w9"]
    )
    batch = texts.tokenizer(TEMPLATE)(
        ["w5", "w6 w7"], ["w3 w4 w8", "w9"], padding=True, return_tensors="pt"
    )
    places = {"start_positions": torch.tensor([4, 4]), "end_positions": torch.tensor([5, 4])}
    loss = transformers.AutoModelForQuestionAnswering.from_pretrained(out)(**batch, **places).loss
    log = texts.train(folder, data, tmp_path / "again", weights=out, dropout=False)
    assert log[0]["loss"] == pytest.approx(loss.item(), 1e-4)
    texts.write_rows(data, question=["w5"], context=["w3"], answer=["w4"])
    with pytest.raises(AutopartError, match="line 1: the context does not have the answer 'w4'"):
        texts.train(folder, data, tmp_path / "other")


def test_each_word_of_a_long_sentence_gets_a_tag_from_an_adapter_with_a_new_head(tmp_path):
    folder = bert(tmp_path, task="token-classification", num_labels=3, lora=4)
    draw, tag_of = random.Random(0), {"w1": "B-X", "w2": "I-X"}
    sentences = [
        " ".join(draw.choices(["w1 w2", "w3", "w4"], k=k)).split() for k in range(1, 25, 3)
    ]
    lines = ("".join(f"{word} {tag_of.get(word, 'O')}\n" for word in each) for each in sentences)
    (data := tmp_path / "a.conll").write_text("\n".join(lines))
    log = texts.train(
        folder, data, out := tmp_path / "out", eval_data=data, steps=40, eval_every=99, **QUICKLY
    )
    expected = [[tag_of.get(word, "O") for word in each] for each in sentences]
    assert log[-1]["eval_f1"] == 1 and log[0]["targets"] + log[1]["targets"] == sum(
        map(len, sentences)
    )
    assert texts.run(folder, data, weights=out) == expected
    tuned = peft.AutoPeftModelForTokenClassification.from_pretrained(out, num_labels=3)
    logits = tuned(**texts.tokenizer(TEMPLATE)("w3 w1 w2", return_tensors="pt")).logits
    assert logits[0, 1:-1].argmax(-1).tolist() == [2, 0, 1]


def test_pairs_for_a_model_without_segments_are_merged_on_resuming(tmp_path):
    (config := zoo.build("masked-lm", "distilbert").config).update({"n_layers": 1, "num_labels": 3})
    model = transformers.DistilBertForSequenceClassification(config)
    folder, out = texts.bundle_of(model, TEMPLATE, tmp_path, num_labels=2, lora=2), tmp_path / "out"
    assert autopart.verify(folder)
    pairs, labels = (texts.sentences(4), texts.sentences(4, seed=1)), ["no", "yes"] * 2
    data = texts.write_rows(tmp_path / "a.jsonl", text1=pairs[0], text2=pairs[1], label=labels)
    texts.train(folder, data, out, steps=1, save_every=1, eval_data=data, lr=0.01)
    log = texts.train(folder, data, out, steps=4, resume=True, merge=True)
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    batch = texts.tokenizer(TEMPLATE)(*pairs, padding=True, return_tensors="pt")
    loss = tuned(batch["input_ids"], batch["attention_mask"], labels=torch.arange(4) % 2).loss
    assert log[-1]["eval_loss"] == pytest.approx(loss.item(), 1e-5)
    assert tuned.config.id2label == {0: "no", 1: "yes"}


def test_images_from_a_folder(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=8, num_labels=5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(model := tmp_path / "model")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(model)
    options = {"microbatches": 4, "num_labels": 2, **ESTIMATED}
    autopart.partition(model, None, 2, folder := tmp_path / "b", **options)
    with pytest.raises(AutopartError, match="has the shape"):  # only its own weights may differ
        autopart.load(folder, model)
    paths = []
    for colour in ("blue", "red"):
        (tmp_path / "data" / colour).mkdir(parents=True)
        for at, (mode, suffix) in enumerate((("RGB", "jpg"), ("RGBA", "png"), ("P", "gif"))):
            paths.append(tmp_path / "data" / colour / f"{at}.{suffix}")
            Image.new("RGB", (9 + at, 12), colour).convert(mode).save(paths[-1])
    data, out = tmp_path / "data", tmp_path / "out"
    log = texts.train(folder, data, out, eval_data=data, epochs=5, **QUICKLY)
    processor = transformers.AutoImageProcessor.from_pretrained(out)
    batch = processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
    tuned = transformers.AutoModelForImageClassification.from_pretrained(out)
    loss = tuned(**batch, labels=torch.arange(6) // 3).loss.item()
    assert (log[-1]["eval_loss"], log[-1]["eval_accuracy"]) == (pytest.approx(loss, 1e-4), 1)
    assert texts.run(folder, data, weights=out) == ["blue"] * 3 + ["red"] * 3
    assert texts.read_rows(tmp_path / "predictions.jsonl")[-1]["file"] == "red/2.gif"
    paths[1].write_bytes(paths[1].read_bytes()[:50])
    with pytest.raises(AutopartError, match=r"blue/1\.png: this is no image that can be read"):
        texts.train(folder, data, tmp_path / "other")


def test_speech_at_another_sampling_rate(tmp_path):
    model, root = generating.model_of("whisper"), tmp_path / "model"
    model.config.max_source_positions = 50
    model = transformers.WhisperForConditionalGeneration(model.config).eval()
    tokens = {"eos_token_id": 2, "pad_token_id": 2, "decoder_start_token_id": 100}
    model.generation_config = transformers.GenerationConfig(**tokens)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    for part in (model, extractor, texts.tokenizer("$A </s>")):
        part.save_pretrained(root)
    autopart.partition(
        root, None, 2, folder := tmp_path / "b", target_len=8, microbatches=2, **ESTIMATED
    )
    (data := tmp_path / "data").mkdir()
    for name, pitch, rate in (("low.wav", 200, 16000), ("high.flac", 3000, 44100)):
        tone = 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)
        soundfile.write(data / name, np.stack([tone, tone], axis=1), rate)
    (data / "metadata.csv").write_text("file_name,text\nlow.wav,w1 w2\nhigh.flac,w3\n")
    log = texts.train(
        folder, data, out := tmp_path / "out", eval_data=data, steps=40, eval_every=99, **QUICKLY
    )
    tones = [0.5 * np.sin(2 * np.pi * pitch * np.arange(16000) / 16000) for pitch in (200, 3000)]
    batch = extractor(tones, sampling_rate=16000, return_tensors="pt")
    loss = model(batch["input_features"], labels=torch.tensor([[6, 7, 2], [8, 2, -100]])).loss
    assert (log[0]["loss"], log[-1]["eval_wer"]) == (pytest.approx(loss.item(), 1e-3), 0)
    assert texts.run(folder, data, weights=out, max_new_tokens=5) == ["w1 w2", "w3"]
    assert texts.read_rows(tmp_path / "predictions.jsonl")[0]["file"] == "low.wav"
    soundfile.write(data / "low.wav", np.zeros(32000), 16000)
    with pytest.raises(AutopartError, match=r"line 2: this lasts 2\.0 s, and the model hears 1 s"):
        texts.run(folder, data)
