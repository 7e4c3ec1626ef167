"""The memory and the time of a language model's head and loss, whole and in chunks.

    python -m benchmarks.head CONFIG [--tokens 2048] [--dtype bfloat16]

CONFIG is a folder with a config.json. The head and the loss run as a stage of their own, forward
and backward, and add to a gradient that is already there.
"""

import argparse
import dataclasses
import functools
import tempfile
import time
from pathlib import Path

import torch
import transformers

import autopart
from autopart.apps.bench.peak_memory import peak_bytes
from autopart.apps.bench.synthetic import RandomWeights, whole_batch
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors
from autopart.runtime.weights.gradient_sums import GradientSums


def head_alone(options, root):
    config = transformers.AutoConfig.from_pretrained(options.config, num_hidden_layers=1)
    config.save_pretrained(root / "model")
    workload = {"seq_len": options.tokens, "dtype": options.dtype, "microbatches": 1}
    layout = {"cut_before": "lm_head", "recompute": "never", "hardware": "h100"}
    autopart.partition(root / "model", None, 1, root / "bundle", **workload, **layout)
    return Bundle(root / "bundle"), config.hidden_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as temporary:
        bundle, width = head_alone(options, Path(temporary))
        manifest, last = bundle.manifest, len(bundle.plan.stages) - 1
        Tensors(bundle, RandomWeights(bundle.interface), device).fill(head := bundle.stage(last))
        whole = match(bundle.interface, (), whole_batch(bundle), training=True)
        inputs = take_totals(bundle.totals(), manifest, whole, device)
    ports, planned = manifest.stages[last], bundle.plan.stages[last]
    runner = StageRunner(head, ports, planned, manifest.flags, (), device)
    (received,) = (v for v in ports.arguments.values() if isinstance(v, int) and v not in inputs)
    hidden = torch.randn(1, options.tokens, width).to(device, getattr(torch, options.dtype))

    def both_passes(loss_only):
        call = dataclasses.replace(whole.on(device, whole.inputs), loss_only=loss_only)
        given = inputs | {received: hidden.clone().requires_grad_()}
        loss = runner.forward(0, call, given, split=False)[call.variant.loss]
        runner.backward(0, {call.variant.loss: torch.ones_like(loss)})
        return float(loss)

    used = []
    for parameter in head.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with GradientSums(head.parameters()).adding():
        for name, loss_only in (("whole", False), ("in chunks", True)):
            work, idle = functools.partial(both_passes, loss_only), peak_bytes(list, (), device)
            used.append(peak_bytes(work, (), device) - idle)
            start, loss = time.perf_counter(), work()
            seconds = time.perf_counter() - start
            print(f"{name:10} {used[-1] / 2**20:7.0f} MiB {seconds:8.3f} s   loss {loss:.4f}")
    print(f"The peak falls by {1 - used[1] / used[0]:.0%}.")


if __name__ == "__main__":
    main()
