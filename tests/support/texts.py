"""Tiny text models with a tokenizer, and data for them."""

import json
import random

import tokenizers
import torch
import transformers

import autopart
from autopart.api.options import grouped
from autopart.apps.data import run_options
from autopart.apps.generate import prediction
from autopart.apps.train import loop
from tests.support import models
from tests.support.parity import ESTIMATED
from tests.support.ranks import on_transports
from tests.support.shared import shared_folder

WORDS = [f"w{number}" for number in range(30)]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ {'user': 'w0', 'assistant': 'w1'}[m.role] }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}w1 {% endif %}"
)


def tokenizer(template):
    vocabulary = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *WORDS]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        template, f"{template} $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    names = ("pad_token", "bos_token", "eos_token", "unk_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **dict(zip(names, vocabulary, strict=False)),
    )


def bundle_of(model, template, root, devices=2, **settings):
    model.save_pretrained(root / "model")
    tokenizer(template).save_pretrained(root / "model")
    settings = {"seq_len": 16, "microbatch_size": 2, "microbatches": 2, **ESTIMATED, **settings}
    autopart.partition(root / "model", devices=devices, out=root / "b", **settings)
    return root / "b"


def causal_bundle():
    """Return the bundle of a GPT-2 that all tests share. Its model is in `model` beside it."""

    def make(root):
        torch.manual_seed(0)
        model = models.gpt2(1)
        model.generation_config.update(repetition_penalty=1.5, suppress_tokens=[*range(35, 40)])
        bundle_of(model, "$A", root)

    return shared_folder("causal-text", make) / "b"


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 6))) for _ in range(count)]


def write_rows(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(folder, data, out, **given):
    """As the command does, on threads. Return the log."""
    groups = grouped(
        given,
        run_options.DataOptions,
        run_options.RunOptions,
        run_options.TrainingOptions,
        run_options.SavingOptions,
    )
    on_transports(
        folder, lambda each: loop.train(folder, data, out, *groups, each, autopart.Pipeline)
    )
    return read_rows(out / "log.jsonl")


def run(folder, data, **given):
    groups = grouped(
        given, run_options.DataOptions, run_options.RunOptions, run_options.DecodingOptions
    )
    out = data.with_name("predictions.jsonl")
    on_transports(
        folder, lambda each: prediction.run(folder, data, out, *groups, each, autopart.Pipeline)
    )
    return [row["prediction"] for row in read_rows(out)]
