"""How time and memory grow when a job is ten times the usual size.

    python -m benchmarks.scaling

The model is a Llama of width 2,048 from a config alone, and its costs are estimated for an A100.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.plans import run

WORKLOAD = "--seq-len 1024 --dtype bfloat16 --hardware a100-80gb --no-cache"


def compare(name, commands):
    (seconds, memory), (more_seconds, more_memory) = map(run, commands)
    time = f"{seconds:.1f} s to {more_seconds:.1f} s | {more_seconds / seconds:.1f}x"
    print(
        f"| {name} | {time} | {memory:.2f} to {more_memory:.2f} GB | {more_memory / memory:.1f}x |",
        flush=True,
    )


def main():
    print("| Ten times the | Time | | Peak memory | |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        root, sizes = Path(scratch), (12, 120)
        for layers in sizes:
            shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
            # Not through Transformers: each command's peak would start from this process's size.
            config = {"model_type": "llama", "num_hidden_layers": layers, **shape}
            (root / str(layers)).mkdir()
            (root / str(layers) / "config.json").write_text(json.dumps(config))
        compare(
            "Layers, 12 to 120: `partition -n 4`",
            [f"partition {root}/{n} {WORKLOAD} -n 4 -o {root}/bundle{n}" for n in sizes],
        )
        plan = f"plan {root}/bundle120"
        compare(
            "Devices, 8 to 80: `plan`, 160 microbatches",
            [f"{plan} -n {n} --microbatches 160" for n in (8, 80)],
        )
        compare(
            "Microbatches, 32 to 320: `plan -n 8`",
            [f"{plan} -n 8 --microbatches {m} -o {root}/{m}.json" for m in (32, 320)],
        )
        plans = [root / f"{m}.json" for m in (32, 320)]
        small, large = (f"{path.stat().st_size / 1e3:.0f}" for path in plans)
        compare(
            f"Plan, {small} to {large} kB: `inspect --html --trace`",
            [f"inspect {path} --html {path}.html --trace {path}.trace" for path in plans],
        )


if __name__ == "__main__":
    main()
