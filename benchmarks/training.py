"""Fine-tuning t5-small on two ranks, against the unsplit model and through failures.

    python benchmarks/training.py [curve] [resume] [memory] [hosts]

`hosts` makes two network namespaces, so it needs Linux, root and iproute2.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from autopart.frontend.checkpoints import Checkpoint

MODEL = "google-t5/t5-small"
EXAMPLES = Path(__file__).parents[1] / "examples"
AUTOPART = [sys.executable, "-m", "autopart"]
WORKLOAD = "-n 2 --seq-len 16 --target-len 12 --microbatch-size 4 --microbatches 4"
DATA = ["--data", EXAMPLES / "dates.csv", "--input-column", "written", "--target-column", "iso"]
LOAD = """
import resource, sys, torch, autopart
from autopart.runtime.pipeline import Pipeline
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
torch.distributed.init_process_group("gloo")
before = peak()
pipe = Pipeline(sys.argv[1], weights=sys.argv[2])
loaded, share = peak(), sum(p.nbytes for p in pipe.parameters()) / 2**20
pipe.save_pretrained(sys.argv[3])
sys.stdout.write(f"  rank {pipe.rank}: holds {share:.0f} MiB, peak +{loaded - before:.0f} MiB "
                 f"after loading, +{peak() - before:.0f} MiB after saving\\n")
"""


def quietly(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def rows(name):
    with (EXAMPLES / name).open(newline="") as file:
        return [(row["written"], row["iso"]) for row in csv.DictReader(file)]


def losses(out):
    path = out / "log.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["loss"] for line in lines]


def unsplit_losses(order):
    """`order` is 1, or -1 to reverse each batch's rows, which changes nothing but rounding."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(MODEL), rows("dates.csv")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0)
    for step in range(30):
        written, iso = map(list, zip(*pairs[16 * step : 16 * step + 16][::order], strict=True))
        batch = tokenizer(written, text_target=iso, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def curve(bundle, scratch):
    options = "--steps 30 --lr 3e-4 --lr-schedule constant --no-dropout --no-shuffle"
    quietly(*AUTOPART, "train", bundle, *DATA, *options.split(), "-o", scratch / "curve")
    curves = {
        "unsplit": list(unsplit_losses(1)),
        "unsplit, reversed": list(unsplit_losses(-1)),
        "the pipeline": losses(scratch / "curve"),
    }
    first, *_, last = curves["unsplit"]
    print(f"curve: the unsplit model's loss goes from {first:.3f} to {last:.3f}")
    for one, other in itertools.combinations(curves, 2):
        errors = (torch.tensor(curves[one]) - torch.tensor(curves[other])).abs()
        shown = ", ".join(f"{errors[:steps].max():.1e} in {steps}" for steps in (1, 10, 20, 30))
        print(f"  {one} and {other} differ by at most {shown} steps")


def right_answers(checkpoint):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    written, iso = zip(*rows("dates_test.csv"), strict=True)
    batch = tokenizer(list(written), padding=True, return_tensors="pt")
    found = tokenizer.decode(model.generate(**batch, max_new_tokens=12), skip_special_tokens=True)
    return found, f"{sum(a == b for a, b in zip(found, iso, strict=True))} of {len(iso)}"


def resume(bundle, scratch):
    options = ["--epochs", "4", "--lr", "1e-3", "--save-every", "30"]
    command = [*AUTOPART, "train", bundle, *DATA, *options, "-o"]
    start = time.perf_counter()
    quietly(*command, whole := scratch / "whole")
    seconds = time.perf_counter() - start
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, broken := scratch / "broken"], **silent) as process:
        while len(losses(broken)) < 70 and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    quietly(*command, broken, "--resume")
    first, second = Checkpoint(whole), Checkpoint(broken)
    largest = max(float((first[name] - second[name]).abs().max()) for name in first)
    print(f"resume: after a kill at step 70 of 120, the weights differ by at most {largest:g}")
    generated, score = right_answers(whole)
    print(f"  in Transformers: {score} right, from {right_answers(MODEL)[1]}; {seconds:.0f} s")
    options = ["--data", EXAMPLES / "dates_test.csv", "--input-column", "written"]
    shown = quietly(*AUTOPART, "run", bundle, "--weights", whole, "--max-new-tokens", 12, *options)
    found = [json.loads(line)["prediction"] for line in shown.splitlines()]
    print(f"  `run` equals `generate` on {sum(map(str.__eq__, found, generated))} of {len(found)}")


def memory(_, scratch):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=24, **sizes))
    model.save_pretrained(folder := scratch / "llama")
    torch.save(model.state_dict(), pickled := scratch / "pytorch_model.bin")
    print(f"memory: a model of {sum(p.nbytes for p in model.parameters()) / 2**20:.0f} MiB")
    del model
    for ranks, weights in ((4, folder), (4, pickled), (8, folder)):
        options = f"-n {ranks} --hardware t4 --schedule 1f1b -o {scratch / 'llama-bundle'}"
        quietly(*AUTOPART, "partition", folder, *options.split())
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        script = [sys.executable, "-c", LOAD, scratch / "llama-bundle", weights, scratch / "saved"]
        shown = quietly(*torchrun, "--nproc-per-node", ranks, "--no-python", *script)
        print(f" {ranks} ranks from {weights.name}", *sorted(shown.splitlines()), sep="\n")


@contextlib.contextmanager
def two_hosts():
    names = [f"autopart{os.getpid()}{end}" for end in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            quietly("ip", "netns", "add", name)
            stack.callback(quietly, "ip", "netns", "delete", name)
        quietly(*f"ip -n {names[0]} link add eth0 type veth peer eth0 netns {names[1]}".split())
        for number, name in enumerate(names, start=1):
            quietly(*f"ip -n {name} address add 10.99.0.{number}/24 dev eth0".split())
            for link in ("lo", "eth0"):
                quietly("ip", "-n", name, "link", "set", link, "up")
        yield names


def hosts(bundle, scratch):
    def start(names, out, *options):
        torchrun = "-m torch.distributed.run --nnodes 2 --master-addr 10.99.0.1 --node-rank"
        command = ["-m", "autopart", "train", bundle, *DATA, "--threads", "1", "-o", out, *options]
        return [
            subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), rank, *command],
                env=os.environ | {"HF_HUB_OFFLINE": "1"},  # the namespaces reach only each other
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank, name in zip("01", names, strict=True)
        ]

    def end(processes):
        try:
            return [process.communicate(timeout=200)[1] for process in processes]
        finally:
            for process in processes:
                process.terminate()

    quietly(*AUTOPART, "train", bundle, *DATA, "--steps", 10, "--threads", 1, "-o", scratch / "one")
    with two_hosts() as names:
        shown = end(processes := start(names, scratch / "two", "--steps", "10"))
        if any(process.returncode for process in processes):
            sys.exit("\n".join(shown))
        first, second = Checkpoint(scratch / "one"), Checkpoint(scratch / "two")
        largest = max(float((first[name] - second[name]).abs().max()) for name in first)
        print(f"hosts: after 10 steps, the weights differ from one host's by at most {largest:g}")

        processes = start(names, scratch / "cut", "--steps", "1000", "--timeout", "20")
        while len(losses(scratch / "cut")) < 3 and processes[0].poll() is None:
            time.sleep(0.1)
        quietly("ip", "-n", names[1], "link", "set", "eth0", "down")
        cut = time.perf_counter()
        shown = end(processes)
        print(
            f"  with the link cut and --timeout 20, both end in {time.perf_counter() - cut:.0f} s"
        )
        for text in shown:
            print(
                "   ", next((line for line in text.splitlines() if line.startswith("Error")), text)
            )


def main():
    parts = {part.__name__: part for part in (curve, resume, memory, hosts)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["curve", "resume", "memory"])
    chosen = [parts[name] for name in parser.parse_args().parts]
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        quietly(*AUTOPART, "partition", MODEL, *WORKLOAD.split(), "-o", bundle)
        for part in chosen:
            part(bundle, Path(scratch))


if __name__ == "__main__":
    main()
