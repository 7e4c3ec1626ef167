"""Generation on two CPU ranks of one thread, against Transformers' `generate` on one thread.

    python -m benchmarks.generation [--models distilgpt2 ...] [--replicas 2] [--bundles FOLDER]

Both run in the same processes by turns, and one rank waits while Transformers runs on the other.
Every answer is compared. The last table is `autopart bench` on the same bundles.
"""

import functools
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import autopart
from autopart.runtime.comm.collectives import anywhere
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from benchmarks.workloads import WORKLOADS, parser, print_row, spread

MODELS = ("smollm2", "distilgpt2", "t5-small")
SHORTEST, USUAL, LONGEST = 8, 48, 80  # new tokens
BATCH = 32  # of Transformers
PARTS = (
    ("The old keeper", "A tired student", "My neighbour", "Our teacher", "The young doctor"),
    ("walked to the harbour", "opened the letter", "repaired the clock", "climbed the hill"),
    ("", "before the storm", "on a cold morning in March", "although nobody had asked for it"),
    ("", "with a friend from the village", "and wrote down everything that had happened there"),
)


class AtOwnLength(transformers.StoppingCriteria):
    """Ends each row of a batch at a length of its own."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, input_ids, scores, **kwargs):
        return self.lengths <= input_ids.shape[1]


def prompts(tokenizer, count, translates):
    draw = random.Random(0)
    texts = [" ".join(filter(None, map(draw.choice, PARTS))) for _ in range(count)]
    if translates:
        texts = [f"translate English to German: {text}." for text in texts]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "right" if translates else "left"
    return dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))


def cases(tokenizer, translates):
    """Yield a name, the prompts, and a function from some of their rows to the settings."""
    many = prompts(tokenizer, 4 * BATCH, translates)
    fixed = {"min_new_tokens": USUAL, "max_new_tokens": USUAL}
    yield "32 prompts", prompts(tokenizer, BATCH, translates), lambda rows: fixed
    yield "one prompt", prompts(tokenizer, 1, translates), lambda rows: fixed

    start = 1 if translates else many["input_ids"].shape[1]
    lengths = torch.linspace(SHORTEST, LONGEST, 4 * BATCH).round().long()
    lengths = lengths[torch.randperm(len(lengths), generator=torch.Generator().manual_seed(0))]
    whole = {"min_new_tokens": LONGEST, "max_new_tokens": LONGEST}
    yield (
        "128, set lengths",
        many,
        lambda rows: whole | {"stopping_criteria": [AtOwnLength(start + lengths[rows])]},
    )
    # Here it is the answers that end themselves, so prompts wait for room in the groups.
    ends = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(".")]
    to_stop = {"min_new_tokens": SHORTEST, "max_new_tokens": LONGEST, "eos_token_id": ends}
    yield "128, to a full stop", many, lambda rows: to_stop


def in_batches(model, batch, settings):
    found = []
    for start in range(0, len(batch["input_ids"]), BATCH):
        rows = slice(start, start + BATCH)
        found += model.generate(**{k: t[rows] for k, t in batch.items()}, **settings(rows)).tolist()
    return found


def timed(transport, work):
    anywhere(transport, False)
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def race(name, folder, rounds, most_cases, transport):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source := WORKLOADS[name][0])
    translates = name == "t5-small"
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(source, dtype=torch.float32) if transport.rank == 0 else None
    pipe, rows = autopart.Pipeline(folder, transport=transport), []
    for case, batch, settings in itertools.islice(cases(tokenizer, translates), most_cases):
        theirs = functools.partial(in_batches, model, batch, settings) if model else list
        ours = functools.partial(pipe.generate, **batch, **settings(slice(None)))
        times = []
        count = rounds if len(batch["input_ids"]) <= BATCH else 1  # the others take minutes
        for _ in range(count + (not rows)):  # the very first warms up
            (expected, their_time), (found, our_time) = (
                timed(transport, w) for w in (theirs, ours)
            )
            times.append((their_time, our_time))
        texts = [
            tokenizer.batch_decode(each, skip_special_tokens=True) for each in (found, expected)
        ]
        same = sum(a == b for a, b in zip(*texts, strict=False))
        start, pad = 1 if translates else batch["input_ids"].shape[1], tokenizer.pad_token_id
        lengths = (found[:, start:] != pad).sum(1).float()
        shown = f"{lengths.min():.0f} to {lengths.max():.0f}, mean {lengths.mean():.0f}"
        rows.append((case, shown, times[-count:], f"{same} of {len(found)}"))
    return rows


def command(*arguments):
    words = [sys.executable, "-m", "autopart", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def speed(models, parent, rounds, most_cases):
    headers = "Model", "Case", "New tokens", "Transformers", "autopart", "Gain", "Same texts"
    print_row(*headers)
    print_row(*["---"] * len(headers))
    for name in models:
        work = functools.partial(race, name, parent / name, rounds, most_cases)
        for case, lengths, times, same in run_locally(Job(work, 2, "cpu", 1800, threads=1)):
            medians = (f"{statistics.median(own):.2f} s" for own in zip(*times, strict=True))
            gains = [theirs / ours for theirs, ours in times]
            gain = spread(gains, ".2f") if gains[1:] else f"{gains[0]:.2f}"
            print_row(name, case, lengths, *medians, gain, same)


def predictions(models, parent):
    print_row("Model", "Tokens a second", "Predicted", "Without drift", "Peak memory", "Predicted")
    print_row(*["---"] * 6)
    for name in models:
        found = json.loads(command("bench", parent / name, "--json", "--steps=2"))
        rate, peaks = found["measured_tokens_per_second"], found["devices"]
        errors = [
            each["predicted_peak_memory"] / each["measured_peak_memory"] - 1 for each in peaks
        ]
        print_row(
            name,
            f"{rate:.0f}",
            f"{found['predicted_tokens_per_second'] / rate - 1:+.1%}",
            f"{found['predicted_tokens_per_second'] / found['slowdown'] / rate - 1:+.1%}",
            " and ".join(f"{each['measured_peak_memory'] / 2**20:.0f} MiB" for each in peaks),
            " and ".join(f"{error:+.1%}" for error in errors),
        )


def main():
    options = parser(__doc__, MODELS)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--replicas", type=int, choices=(1, 2), default=1)
    options.add_argument("--cases", type=int, help="run only so many, from the first")
    options.add_argument("--bundles", type=Path, help="keep them here, and use those that are")
    options.add_argument("--only", choices=("speed", "predictions"))
    options = options.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        parent = (options.bundles or Path(temporary)).resolve() / f"replicas-{options.replicas}"
        for name in (name for name in options.models if not (parent / name).exists()):
            flags = "--seq-len=48", f"--max-new-tokens={LONGEST}", "--threads=1", "--dtype=float32"
            flags += (f"--replicas={options.replicas}",)
            command(
                "partition", WORKLOADS[name][0], "-n2", "--generate", "-o", parent / name, *flags
            )
        if options.only != "predictions":
            speed(options.models, parent, options.rounds, options.cases)
        if options.only != "speed":
            print()
            predictions(options.models, parent)


if __name__ == "__main__":
    from benchmarks import generation  # under this name the ranks can find `race`

    generation.main()
