"""Split tiny versions of many architectures over three devices, and compare each.

    python -m benchmarks.zoo [NAME ...]

It prints the table in docs/models.md, and fails if any model neither matches nor is refused, or if
one of the first group does not match. Those of timm are left out unless it is installed.
"""

import concurrent.futures
import importlib.util
import multiprocessing
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from autopart.errors import AutopartError, first_line
from tests.support import wider_zoo, zoo

MATCHES = "matches"


def try_one(task, name):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if name in wider_zoo.ENTRIES:
                plan = wider_zoo.assert_matches(name, Path(scratch, "bundle"))
            else:
                plan = zoo.assert_matches(task, name, Path(scratch, "bundle"))
        except AutopartError as error:
            return "refused", " ".join(str(error).splitlines()[::2])[:300]
        except Exception as error:
            return "WRONG", f"{type(error).__name__}: {first_line(error)}"
    said = " ".join(str(warning.message) for warning in caught)
    opaque = re.findall(r"([\w.]+)(?: \([^)]*\))? is kept whole", said)
    notes = [f"`{each}` is opaque" for each in opaque]
    others = {
        "imports a custom op": "not standalone" in said and not opaque,
        "warns of coupled rows": plan.coupled and not plan.gathers,
        "with `--coupled exact`": plan.gathers,
        "needs labels": "will need labels" in said,
        "guards a branch": "Only one side" in said,
    }
    notes += [note for note, applies in others.items() if applies]
    return MATCHES, ", ".join(notes)


def main():
    rows = [
        (task, name, group is zoo.ARCHITECTURES)
        for group in (zoo.ARCHITECTURES, zoo.FURTHER_ARCHITECTURES)
        for task, names in group.items()
        for name in names.split()
    ]
    rows += [
        (entry.kind, name, False)
        for name, entry in wider_zoo.ENTRIES.items()
        if entry.kind != "timm" or importlib.util.find_spec("timm")
    ]
    rows = [row for row in rows if row[1] in sys.argv[1:] or not sys.argv[1:]]
    print("| Architecture | Task | Result | Notes |\n|---|---|---|---|")
    context, results = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        jobs = [pool.submit(try_one, task, name) for task, name, _ in rows]
        for (task, name, is_required), job in zip(rows, jobs, strict=True):
            result, notes = job.result()
            results.append((result, is_required))
            print(f"| {name} | {task} | {result} | {notes} |", flush=True)
    print(f"\n{sum(result == MATCHES for result, _ in results)} of {len(results)} match.")
    sys.exit(any(r != MATCHES and (required or r == "WRONG") for r, required in results))


if __name__ == "__main__":
    main()
