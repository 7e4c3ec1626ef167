"""Partition real checkpoints from the hub, with measured costs, and verify each on real ranks.

    python benchmarks/checkpoints.py [PART OF A NAME ...]

It prints the second table in docs/models.md.
"""

import sys
import tempfile
import warnings

import autopart

MODELS = [
    ("google-t5/t5-small", 4, {"keep_whole": ["T5Block"]}),
    ("distilbert/distilgpt2", 4, {}),
    ("google-bert/bert-base-uncased", 4, {}),
    ("google/flan-t5-small", 3, {}),
    ("openai-community/gpt2", 3, {}),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 3, {}),
    ("google/vit-base-patch16-224", 3, {"microbatches": 3}),
    ("microsoft/resnet-50", 3, {"microbatches": 3, "microbatch_size": 2}),
    ("openai/whisper-tiny", 3, {"microbatches": 3}),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 3, {"task": "classification"}),
    ("distilbert/distilbert-base-cased-distilled-squad", 3, {"task": "question-answering"}),
    ("distilbert/distilbert-base-uncased", 3, {"task": "classification"}),
]


def main():
    warnings.simplefilter("ignore", autopart.AutopartWarning)
    print("| Checkpoint | Ranks | Options | Result | Largest error |\n|---|---|---|---|---|")
    verdicts = []
    for name, ranks, options in MODELS:
        if not sys.argv[1:] or any(part in name for part in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as scratch:
                autopart.partition(name, devices=ranks, out=f"{scratch}/bundle", **options)
                verdicts.append(verdict := autopart.verify(f"{scratch}/bundle"))
            error = max((check.error for check in verdict.checks), default=float("nan"))
            shown = ", ".join(f"`{key}={value!r}`" for key, value in options.items())
            result = "matches" if verdict else "WRONG"
            print(f"| {name} | {ranks} | {shown} | {result} | {error:.0e} |", flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
