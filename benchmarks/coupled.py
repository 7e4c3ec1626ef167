"""What `--coupled exact` costs: CLIP ViT-B/32's shape, with random weights, on two CPU ranks.

    python -m benchmarks.coupled [--rounds 3]

All plans come from one profile, and take turns. A step has 8 microbatches of 2 rows.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

import autopart
from benchmarks.workloads import MICROBATCHES, print_row, spread

PLANS = {
    "`accumulate`": {"coupled": "accumulate"},
    "`exact`": {"coupled": "exact"},
    "`exact`, `--recompute always`": {"coupled": "exact", "recompute": "always"},
    "`exact`, on one rank": {"coupled": "exact", "devices": 1},
}


def clip():
    config = transformers.CLIPConfig()
    batch = {
        "input_ids": torch.randint(config.text_config.vocab_size, (2, 32)),
        "pixel_values": torch.randn(2, 3, 224, 224),
        "return_loss": True,
    }
    return transformers.CLIPModel(config), batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore", autopart.AutopartWarning)
    model, batch = clip()
    profile = autopart.profile(model, batch, devices=2, threads=1)
    with tempfile.TemporaryDirectory() as temporary:
        folders = {name: Path(temporary, str(number)) for number, name in enumerate(PLANS)}
        plans = {
            name: autopart.partition(
                model,
                batch,
                out=folders[name],
                profile=profile,
                microbatches=MICROBATCHES,
                **{"devices": 2} | options,
            )
            for name, options in PLANS.items()
        }
        seconds = {name: [] for name in PLANS}
        for _ in range(rounds):
            for name, folder in folders.items():
                seconds[name].append(autopart.bench(folder, batch, steps=1, threads=1).step_time)
    plain = next(iter(PLANS))
    print_row("Plan", "Step", "Over `accumulate`, measured", "Simulated")
    print_row(*["---"] * 4)
    for name, own in seconds.items():
        ratios = [a / b for a, b in zip(own, seconds[plain], strict=True)]
        simulated = plans[name].prediction.step_time / plans[plain].prediction.step_time
        print_row(
            name, f"{statistics.median(own):.2f} s", spread(ratios, ".2f"), f"{simulated:.2f}"
        )


if __name__ == "__main__":
    main()
