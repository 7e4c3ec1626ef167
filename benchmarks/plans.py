"""Plan quality against the baselines, and the time that planning takes.

    python benchmarks/plans.py CONFIGS [t5-3b] [others] [replicas] [lines] [layouts]

CONFIGS is a folder with a Transformers folder for each model below; a config.json is enough. Step
times are simulated, from data sheets. Seconds and memory are those of the command itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autopart.api import read_plan
from autopart.report.layouts import degrees_of

T5 = "--seq-len 512 --target-len 4 --microbatch-size 4 --dtype float32 --hardware rtx-2080-ti"
T5_11B = "--seq-len 512 --target-len 128 --dtype bfloat16 --hardware a100-80gb"
OTHERS = [
    ("bert-large", "--seq-len 512 --microbatch-size 8 --hardware t4", "-n 4"),
    ("gpt2-xl", "--seq-len 1024 --dtype float16 --hardware v100", "-n 8"),
    ("gpt-1.3b", "--seq-len 2048 --dtype bfloat16 --hardware rtx-3090", "-n 4"),
    ("llama-1b", "--seq-len 2048 --dtype bfloat16 --hardware rtx-4090", "-n 4"),
    ("t5-11b", T5_11B, "-n 8 --bandwidth 200GB/s"),
    ("llama-70b", "--seq-len 4096 --dtype bfloat16 --hardware h100", "-n 32 --bandwidth 50GB/s"),
]
A100 = "--dtype bfloat16 --hardware a100-80gb"
HOSTS = Path(__file__).parents[1] / "profiles" / "64-h100.cluster.json"
LAYOUTS = [
    ("llama-8b", f"--seq-len 8192 {A100}", "-n 8 --global-batch 128 --compile"),
    ("llama-8b", f"--seq-len 2048 {A100}", "-n 8 --global-batch 32 --bandwidth 12GB/s"),
    (
        "llama-70b",
        "--seq-len 8192 --dtype bfloat16 --hardware h100",
        f"--cluster {os.path.relpath(HOSTS)} --global-batch 128 --compile",
    ),
    (
        "gpt-4b-256k",
        f"--seq-len 2048 {A100}",
        "-n 8 --global-batch 128 --replicas 1 --tensor-parallel 1",
    ),
    (
        "gpt-4b-256k",
        f"--seq-len 2048 {A100}",
        "-n 8 --microbatches 128 --split-vocabulary",
    ),
]
HEADER = (
    "| Model | Options | Step | Balance | Utilization | Gap | `best_blocks` | `equal_blocks` | "
    "Stages | Planning |"
)
COMMAND = [sys.executable, "-m", "autopart_cli"]


def run(arguments):
    """Return a command's seconds and its peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *arguments.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"autopart {arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def report(model, profile, options):
    plan = Path(profile).with_name("plan.json")
    seconds, _ = run(f"plan {profile} {options} -o {plan}")
    found = json.loads(subprocess.check_output([*COMMAND, "inspect", plan, "--json"]))
    baselines = (found["baselines"][name] for name in ("best_blocks", "equal_blocks"))
    cells = [
        model,
        f"`{options}`",
        f"{found['step_time']:.2f} s",
        f"{found['balance']:.3f}",
        f"{found['utilization']:.3f}",
        f"{found['gap']:.1%}",
        *(f"{each / found['step_time']:.3f}x" if each else "does not fit" for each in baselines),
        f"{len(found['stages'])}" + f" x {found['replicas']} replicas" * (found["replicas"] > 1),
        f"{seconds:.1f} s",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def report_layouts(configs, profile):
    print(
        "| Model | Options | Layout | Rows | Tokens/s a GPU | `fsdp` | `best_blocks` | Planning |"
    )
    plan, profiled = Path(profile).with_name("plan.json"), None
    for model, workload, options in LAYOUTS:
        if profiled != (profiled := (model, workload)):
            run(f"profile {configs / model} {workload} -o {profile}")
        seconds, _ = run(f"plan {profile} {options} -o {plan}")
        found = read_plan(plan)
        times, updates = found.prediction.baselines, found.prediction.baseline_updates
        rivals = (
            times[name] and times[name] + updates.get(name, found.prediction.update_time)
            for name in ("fsdp", "best_blocks")
        )
        cells = (
            model,
            f"`{options}`",
            degrees_of(found),
            found.sizes["batch"],
            f"{found.tokens_per_second / found.mesh.size:,.0f}",
            *(f"{each / found.iteration_time:.2f}x" if each else "does not fit" for each in rivals),
            f"{seconds:.1f} s",
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def count_lines(model, options, folder):
    run(f"partition {model} {T5} --bandwidth 12GB/s {options} -o {folder}")
    texts = [path.read_text() for path in folder.glob("stage_*.py")]
    lines = [text.count("\n") for text in texts]
    calls = sum(text.count("torch.ops.") for text in texts)
    sizes = f"{len(lines)} stages, {sum(lines)} lines, longest {max(lines)}"
    print(f"{options}: {sizes}, {calls} calls of torch.ops")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("configs", type=Path)
    everything = ["t5-3b", "others", "replicas", "lines", "layouts"]
    parser.add_argument("parts", nargs="*", default=everything)
    arguments = parser.parse_args()
    configs, parts = arguments.configs, arguments.parts
    print(HEADER, "|---" * (HEADER.count("|") - 1) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        profile = f"{scratch}/profile.json"
        for model, workload, options in OTHERS if "others" in parts else ():
            run(f"profile {configs / model} {workload} -o {profile}")
            report(model, profile, options)
        if "replicas" in parts:
            run(f"profile {configs / 't5-11b'} {T5_11B} -o {profile}")
            report("t5-11b", profile, "-n 256 --replicas auto --bandwidth 25GB/s")
        if "t5-3b" in parts:
            seconds, memory = run(
                f"partition {configs / 't5-3b'} {T5} -n 16 --bandwidth 12GB/s -o {scratch}/bundle"
            )
            Path(scratch, "bundle", "profile.json").replace(profile)
            for options in (f"-n {n} --memory {size}GiB" for size in (80, 11) for n in (8, 16)):
                report("t5-3b", profile, f"{options} --bandwidth 12GB/s")
            print(f"\nThe whole partition of t5-3b on 16 devices: {seconds:.0f} s, {memory:.2f} GB")
        for schedule in ("auto", "1f1b") if "lines" in parts else ():
            count_lines(configs / "t5-3b", f"-n 8 --schedule {schedule}", Path(scratch, schedule))
        if "layouts" in parts:
            report_layouts(configs, profile)


if __name__ == "__main__":
    main()
