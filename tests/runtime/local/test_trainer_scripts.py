"""One script, with and without `parallelize`, ends with the same weights."""

import copy

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import autopart
from autopart.runtime.local import overlap
from tests.support import models
from tests.support.parity import ESTIMATED, close

pytestmark = [pytest.mark.end_to_end, pytest.mark.filterwarnings("error::autopart.AutopartWarning")]
WORDS = ["[PAD]", "[UNK]", "[EOS]", *(f"w{index}" for index in range(models.VOCABULARY - 3))]


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[EOS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def texts(seed, count=24):
    rows = models.tokens(count, 9, seed)["input_ids"].tolist()
    return ["".join(f" {WORDS[token]}" for token in row if token) for row in rows]


def lora():
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )


def settings(folder, **others):
    steps = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    steps |= {"optim": "sgd", "learning_rate": 0.5, "save_steps": 2}
    return {"output_dir": folder, "use_cpu": True, **steps, **others}


def plain(model, folder, **others):
    batch = models.tokens(24, 9)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(**settings(folder, **others))
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def plain_with_lora(model, folder, **others):
    return plain(peft.get_peft_model(model, lora()), folder, **others)


def with_soft_prompt(model, folder, **others):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return plain(peft.get_peft_model(model, config), folder, **others)


def sft(model, folder, adapter=None, **others):
    rows = datasets.Dataset.from_dict({"text": texts(0)})
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings(folder, **others)),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer(),
        peft_config=adapter and adapter(),
    )


def dpo(model, folder, adapter=None, copies=False, **others):
    columns = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}
    rows = datasets.Dataset.from_dict(columns)
    return trl.DPOTrainer(
        model,
        copy.deepcopy(model) if copies else None,
        trl.DPOConfig(**settings(folder, **others)),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer(),
        peft_config=adapter and adapter(),
    )


REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}
# TRL's defaults are bf16 and gradient checkpointing. In float32, the rows can be split as well.
SCRIPTS = {
    "bf16 and checkpointing": (plain, {"bf16": True, "gradient_checkpointing": True}),
    "lora afterwards": (plain_with_lora, REENTRANT),
    "soft prompt": (with_soft_prompt, {}),
    "sft": (sft, {}),
    "sft packed": (sft, {"packing": True, "max_length": 16, "bf16": False}),
    "sft with peft_config": (sft, {"adapter": lora, "bf16": False}),
    "dpo": (dpo, {}),
    "dpo with a copy": (dpo, {"copies": True, "bf16": False}),
    "dpo with peft_config": (dpo, {"adapter": lora, "bf16": False}),
}


def assert_same_training(model, script, options, folder, monkeypatch):
    # Under bf16 a weight's gradient is rounded for each microbatch, so there must be only one.
    is_rounded = options.get("bf16", script in (sft, dpo))
    example = models.tokens(8 if is_rounded else 2, 8)
    planning = {"microbatches": 1 if is_rounded else 4, "cut_before": "*.layers.1"}
    module = autopart.parallelize(model, example, ["cpu:0", "cpu:1"], **planning, **ESTIMATED)
    stages_run, call_module = set(), overlap.call_module

    def recording(stage, *rest):
        stages_run.add(type(stage).__name__)
        return call_module(stage, *rest)

    monkeypatch.setattr(overlap, "call_module", recording)
    results = []
    for name, each in {"split": module, "original": model}.items():
        torch.manual_seed(0)
        trainer = script(each, folder / name, **options)
        before = copy.deepcopy(trainer.model.state_dict())
        trainer.train()
        figures = {
            k: v for k, v in trainer.evaluate().items() if "time" not in k and "_per_" not in k
        }
        results.append((trainer.model.state_dict(), figures))
    close(*results)
    assert max((results[1][0][name] - old).abs().max() for name, old in before.items()) > 1e-4
    assert stages_run == {"Stage0", "Stage1"}


@pytest.fixture
def model(tmp_path):
    """One from a folder, since DPO loads its reference from there."""
    models.llama(2).save_pretrained(tmp_path / "model")
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_weights_and_the_metrics_are_the_originals(name, model, tmp_path, monkeypatch):
    assert_same_training(model, *SCRIPTS[name], tmp_path, monkeypatch)


def test_dpo_on_an_adapter_that_was_there_before(model, tmp_path, monkeypatch):
    adapted = peft.get_peft_model(model, lora())
    assert_same_training(adapted, dpo, {"bf16": False}, tmp_path, monkeypatch)
