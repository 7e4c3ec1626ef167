"""Fine-tuning on two CPU ranks of one thread: against TRL, with packing, and on a million rows.

python -m benchmarks.finetuning [trl] [packing] [reading]
"""

import argparse
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import peft
import pyarrow
import pyarrow.parquet
import torch
import transformers
import trl

import autopart
from autopart.apps.data.chat import Conversation
from autopart.apps.data.run_options import DataOptions
from autopart.apps.tasks.batches import Collator, Example
from autopart.apps.tasks.chat_template import learned_tokens
from autopart.apps.tasks.model import TaskModel
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from benchmarks.generation import command, timed
from benchmarks.workloads import print_row, spread

CHAT_MODEL, STEPS, ROWS, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 4, 3e-4
CHAT = Path(__file__).parents[1] / "examples" / "chat.jsonl"
LONGEST, ROUNDS = 512, 7


def against_trl(scratch):
    """Both start from the same adapter. TRL is given the template with markers that it ships."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    (model := peft.get_peft_model(base, config)).save_pretrained(scratch / "first")
    command("partition", CHAT_MODEL, "-n2", "--lora=16", "-o", bundle := scratch / "chat")
    flags = f"--steps {STEPS} --batch-size {ROWS} --lr {RATE} --no-shuffle --no-dropout".split()
    command(
        "train",
        bundle,
        "--data",
        CHAT,
        "--weights",
        scratch / "first",
        *flags,
        "-o",
        scratch / "out",
    )
    ours = [json.loads(line) for line in (scratch / "out" / "log.jsonl").read_text().splitlines()]

    rows = [json.loads(line) for line in CHAT.read_text().splitlines()]
    settings = trl.SFTConfig(
        scratch / "trl",
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        learning_rate=RATE,
        assistant_only_loss=True,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(rows))
    trainer.remove_callback(transformers.PrinterCallback)
    tokenizer, same = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), 0
    for row, prepared in zip(rows, trainer.train_dataset, strict=True):
        batch = trainer.data_collator([prepared])
        theirs = batch["input_ids"][0].tolist(), (batch["labels"][0] != -100).tolist()
        same += learned_tokens(tokenizer, Conversation(row["messages"])) == theirs
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    largest = max(abs(own["loss"] - loss) for own, loss in zip(ours, losses, strict=True))
    print(f"trl: the same tokens are learned in {same} of {len(rows)} chats")
    print(f"  the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, within {largest:.1e}")


def race(folder, transport):
    pipe, draw = autopart.Pipeline(folder, transport=transport).eval(), random.Random(0)
    collator, found = Collator(TaskModel(pipe.bundle, None, DataOptions())), []
    for count in (2, *[14] * ROUNDS):  # as many as `train --pack` takes; the first warms up
        texts = [draw.choices(range(50_000), k=draw.randint(20, 500)) for _ in range(count)]
        examples = [Example({"input_ids": text, "labels": text}) for text in texts]
        packed = [each | {"use_cache": False} for each in collator.packed(examples, LONGEST)]
        calls = {
            "Padded to the step's longest": {"batch": collator.padded(examples, False)},
            "Grouped by length": {"microbatches": collator.by_length(examples, False)},
            "`--pack`": {"microbatches": packed},
        }
        results = {}
        for name, call in calls.items():
            pipe.zero_grad()
            loss, seconds = timed(transport, functools.partial(pipe.step, **call))
            results[name] = sum(map(len, texts)) / seconds, loss.item()
        found.append(results)
    return found[1:]


def packing(scratch):
    flags = f"-n2 --seq-len {LONGEST} --microbatch-size 2 --microbatches 4 --pack --threads 1"
    command("partition", "distilbert/distilgpt2", *flags.split(), "-o", scratch / "packing")
    rounds = run_locally(
        Job(functools.partial(race, scratch / "packing"), 2, "cpu", 900, threads=1)
    )
    print_row("Rows", "Useful tokens a second", "Gain", "Largest difference of the loss")
    print_row(*["---"] * 4)
    padded, *_ = rounds[0]
    for name in rounds[0]:
        rates = spread([each[name][0] for each in rounds], ".0f")
        gains = spread([each[name][0] / each[padded][0] for each in rounds], ".2f")
        print_row(name, rates, gains, f"{max(abs(r[name][1] - r[padded][1]) for r in rounds):.0e}")


READ = """
import sys
from pathlib import Path
from autopart.apps.data import lookup, prompts, rows, run_options, sources
name = sources.DataName(Path(sys.argv[1]))
found = lookup.looked_up(name, run_options.DataOptions(), "causal-lm", True)
rows.Rows(found.table, prompts.prompts(found, True, False))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def reading(scratch):
    """One process reads and checks rows of 0.3 kB. This part needs Linux."""
    print_row("Format", "Peak memory at 100,000 rows", "At a million", "Time")
    print_row(*["---"] * 4)
    for suffix in ("jsonl", "json", "csv", "parquet"):
        peaks = []
        for count in (10**5, 10**6):
            rows = [
                {"prompt": os.urandom(100).hex(), "completion": "a" * 100} for _ in range(count)
            ]
            if suffix == "parquet":
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), scratch / "a.parquet")
            elif suffix == "csv":
                (scratch / "a.csv").write_text(
                    "\n".join(map(",".join, [rows[0], *map(dict.values, rows)]))
                )
            else:
                text = json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows))
                (scratch / f"a.{suffix}").write_text(text)
            start = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", READ, scratch / f"a.{suffix}"])
            peaks.append(f"{int(peak) / 1024:.0f} MiB")
        print_row(suffix, *peaks, f"{time.perf_counter() - start:.0f} s")


def main():
    parts = {"trl": against_trl, "packing": packing, "reading": reading}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    from benchmarks import finetuning  # under this name the ranks can find `race`

    finetuning.main()
