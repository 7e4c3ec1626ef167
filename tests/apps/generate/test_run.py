"""`autopart run` on a bundle for generation."""

import json
import shutil

import pytest
import torch
import transformers

import autopart
from autopart import AutopartError, AutopartWarning
from autopart.api.options import grouped
from autopart.apps.data import run_options
from autopart.apps.generate import prediction
from tests.support import generating, parity, texts
from tests.support.processes import AUTOPART, finished
from tests.support.ranks import on_transports
from tests.support.shared import shared_folder

PROMPTS = texts.sentences(9)
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ {'system': 'w0', 'user': 'w1', 'assistant': 'w2'}[m.role] }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}w2{% endif %}"
)


@pytest.fixture(scope="module")
def folder():
    def make(root):
        model, tokenizer = generating.model_of("gpt2", vocab_size=35), texts.tokenizer("<s> $A")
        model.generation_config.update(eos_token_id=[2, 3], no_repeat_ngram_size=2, do_sample=True)
        tokenizer.chat_template = TEMPLATE
        for each in (model, tokenizer):
            each.save_pretrained(root / "model")
        sizes = {"seq_len": 24, "max_new_tokens": 8, "microbatch_size": 2}
        autopart.partition(
            root / "model", None, 2, root / "b", generate=True, **sizes, **parity.ESTIMATED
        )

    return shared_folder("generating-text", make) / "b"


def alone(folder, prompts, **settings):
    """Return the original's answer to each prompt by itself, which is a text or a conversation."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.with_name("model"))
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder.with_name("model")), []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = tokenizer(prompt)["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        made = model.generate(
            torch.tensor([ids]), **{"max_new_tokens": 8, "do_sample": False} | settings
        )
        found.append(tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True))
    return found


def said(text, role="user"):
    return {"role": role, "content": text}


def test_each_row_gets_the_answer_that_it_would_get_alone(folder, tmp_path):
    data = texts.write_rows(tmp_path / "a.jsonl", prompt=PROMPTS)
    assert len(set(expected := alone(folder, PROMPTS))) > 3
    assert texts.run(folder, data) == texts.run(folder, data, temperature=0) == expected
    assert texts.run(folder, data, top_k=1) == expected
    assert texts.run(folder, data, beams=3) == alone(folder, PROMPTS, num_beams=3) != expected


def test_samples_follow_from_the_seed_and_the_line(folder, tmp_path):
    data = texts.write_rows(tmp_path / "a.jsonl", prompt=["w3 w4"] * 6)
    drawn = texts.run(folder, data, temperature=2, top_p=0.9, seed=5)
    assert len(set(drawn)) > 3
    assert texts.run(folder, data, temperature=2, top_p=0.9, seed=5, batch_size=4) == drawn
    assert texts.run(folder, data, temperature=2, top_p=0.9, seed=6) != drawn


def test_chat(folder, tmp_path):
    talks = [[said("w9", "system"), said("w5"), said("w6", "assistant"), said(p)] for p in PROMPTS]
    expected = alone(folder, talks)
    answered = [[*talk, said("w7", " Assistant")] for talk in talks]
    assert texts.run(folder, texts.write_rows(tmp_path / "a.jsonl", messages=answered)) == expected
    both = texts.write_rows(tmp_path / "b.jsonl", prompt=PROMPTS, messages=talks)
    assert (
        texts.run(folder, both, chat=True)
        == texts.run(folder, both, input_columns="messages")
        == expected
    )
    with pytest.warns(AutopartWarning, match="'prompt' is read, and not 'messages'"):
        assert texts.run(folder, both) == alone(folder, PROMPTS)
    (plain := tmp_path / "c.txt").write_text("\n".join(PROMPTS))
    assert texts.run(folder, plain, chat=True) == alone(folder, [[said(p)] for p in PROMPTS])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [{"who": "human", "value": "w1"}]}, "must have a `role` and a `content`"),
        ({"messages": [said("w1", "assistant")]}, "nothing for the assistant to answer"),
        ({"messages": [said("w1", "tool")]}, "template refuses this: no tools"),
        ({"messages": [said("w1", "narrator")]}, "the role 'narrator' is none of system"),
        ({"messages": "w1"}, "must be a list"),
        (
            {"messages": [said("w1 " * 30)]},
            "has 33 tokens and may get 8 more, and the cache is for 32",
        ),
    ],
)
def test_a_bad_row_is_refused_before_the_weights_are_read(
    row, words, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(autopart.Pipeline, "__init__", None)
    (data := tmp_path / "a.jsonl").write_text(
        f"{json.dumps({'messages': [said('w1')]})}\n{json.dumps(row)}"
    )
    with pytest.raises(AutopartError, match=f"line 2: .*{words}"):
        texts.run(folder, data)


@pytest.mark.parametrize("given", [{}, {"chat": False}, {"beams": 2}])
def test_one_prompt_is_answered_on_stdout(given, folder, capsys):
    groups = grouped(
        given, run_options.DataOptions, run_options.RunOptions, run_options.DecodingOptions
    )
    prompt = run_options.Prompt(PROMPTS[0])
    on_transports(folder, lambda each: prediction.run(folder, prompt, None, *groups, each))
    asked = PROMPTS[0] if "chat" in given else [said(PROMPTS[0])]
    assert (
        capsys.readouterr().out == alone(folder, [asked], num_beams=given.get("beams", 1))[0] + "\n"
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either --data FILE or --prompt"),
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": "a", "top_p": 1.5}, "top_p must be"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature must be"),
    ],
)
def test_bad_options(options, words, folder):
    with pytest.raises(AutopartError, match=words):
        autopart.run(folder, **options)


@pytest.mark.end_to_end
def test_verify_and_bench(folder, tmp_path):
    status, out, _ = finished(*AUTOPART, "bench", folder, "--steps=1", "--json")
    figures = json.loads(out)
    assert not status and figures["measured_tokens_per_second"] == pytest.approx(
        4 * 8 / figures["measured_step_time"]
    )
    for device in figures["devices"]:
        assert device["predicted_peak_memory"] == pytest.approx(
            device["measured_peak_memory"], rel=0.25
        )
    assert [check.label for check in autopart.verify(folder).checks if not check.wrong] == [
        "prefill: logits",
        "decode: logits",
    ]

    shutil.copytree(folder.parent, tmp_path, dirs_exist_ok=True)
    stage = tmp_path / "b" / "decode" / "stage_01.py"
    stage.write_text(stage.read_text().replace("values[:, :, -1] =", "values[:, :, -2] ="))
    assert [check.wrong for check in autopart.verify(tmp_path / "b").checks] == [0, 1]
