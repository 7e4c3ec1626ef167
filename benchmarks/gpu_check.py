"""What GPUs can show of the CUDA path. It needs no network.

    python -m benchmarks.gpu_check [PART ...] [--out profiles] [--hardware NAME] [--cpu]

gradients  One rank in float32, in bfloat16 and under autocast, and `parallelize`.
ranks      `verify` and `bench` on two ranks over NCCL, or on one if there is one GPU.
           Both run with and without --staleness 1.
eager      A Llama's stages against the original model: time, memory and gradients.
compiled   The same under torch.compile.
profile    T5-3B's shape beside the data sheet's estimate, and each stage of a 16-device plan
           against its prediction.
predictions  Whole steps of five models, against their profiles and against the data sheet.

`--cpu` does the same with tiny models and gloo. The exit status is 1 if a gradient is wrong.
"""

import argparse
import collections
import dataclasses
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from msgspec.structs import replace

import autopart
from autopart.apps.bench.peak_memory import peak_bytes
from autopart.apps.bench.synthetic import RandomWeights, whole_batch
from autopart.ir import files
from autopart.ir.hardware import DATA_SHEETS
from autopart.profiling.machine import origin_of
from autopart.report import measured, plans, tables, terminal
from autopart.runtime.engine.action_timer import Timeline
from autopart.runtime.engine.calls import match
from autopart.runtime.engine.microbatches import split
from autopart.runtime.engine.ports import take_totals
from autopart.runtime.engine.stage_runner import StageRunner
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors
from benchmarks.gpu_predictions import compare_steps
from benchmarks.gpu_race import race

SMALL = {"vocab_size": 512, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "num_layers": 1}
T5_3B = {"d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_heads": 32, "num_layers": 24}
SHORT = {"seq_len": 24, "target_len": 8, "microbatch_size": 2}
LONG = {"seq_len": 512, "target_len": 4, "microbatch_size": 4}
PASSES = 5
PARTS = ("gradients", "ranks", "eager", "compiled", "profile", "predictions")


def folder_for(root, name, shape):
    transformers.T5Config(decoder_start_token_id=0, **shape).save_pretrained(root / name)
    return root / name


def check_gradients(model, out, **precision):
    """On one rank, with three stages, recomputation, and backward both split and not."""
    cuts = ["decoder.block.0", "lm_head"]
    options = {"cut_before": cuts, "recompute": "always", "schedule": "interleaved", **precision}
    plan = autopart.partition(model, devices=1, out=out, cache_graph=True, **SHORT, **options)
    actions = re.sub(r"B(\d+\.[02])\b", r"I\1 W\1", plan.schedule.devices[0])
    assert "W" in actions
    files.write(
        replace(plan, schedule=replace(plan.schedule, devices=(actions,))), out / "plan.json"
    )
    terminal.print_verdict(tables.console(), verdict := autopart.verify(out))
    return verdict.passed


def check_one_process(folder, devices):
    """The moves between devices, with a tied weight and recomputation on both."""
    model = transformers.T5ForConditionalGeneration(transformers.T5Config.from_pretrained(folder))
    ids = torch.randint(2, SMALL["vocab_size"], (8, 12))
    batch = {"input_ids": ids, "labels": ids[:, :5].clone()}
    options = {"cut_before": "decoder.block.0", "recompute": "always", "hardware": "t4"}
    module = autopart.parallelize(model.eval(), batch, devices, **options)
    for each in (model, module):
        each(**batch).loss.backward()
    pairs = zip(module.parameters(), model.parameters(), strict=True)
    error = max((a.grad.cpu() - b.grad).norm() / b.grad.norm() for a, b in pairs)
    print(f"parallelize on {' and '.join(devices)}: the largest error of a gradient is {error:.1e}")
    return error < 1e-3


def check_ranks(model, out, count):
    """With two: transfers both ways, and a weight that both hold."""
    cuts = ["encoder.final_layer_norm", "decoder.block.0", "lm_head"]
    verdicts, options = [], {"cut_before": cuts, "cache_graph": True, **SHORT}
    for staleness in (0, 1):
        autopart.partition(model, devices=count, out=out, staleness=staleness, **options)
        verdicts.append(autopart.verify(out))
        terminal.print_verdict(tables.console(), verdicts[-1])
        terminal.print_measurement(tables.console(), measured.figures(autopart.bench(out, steps=2)))
    return all(verdicts)


def compare_estimate(profile, estimate):
    seconds = collections.defaultdict(lambda: [0.0, 0.0])
    for column, each in enumerate((profile, estimate)):
        for node in each.nodes:
            for name in (node.op, "all ops"):
                seconds[name][column] += sum(each.costs[node.cost].seconds)
    print(f"\nOne microbatch, {profile.origin}, and {estimate.origin}:")
    for name, (found, guessed) in sorted(seconds.items(), key=lambda item: -item[1][0])[:8]:
        print(
            f"  {name:30} {found * 1e3:9.2f} ms {guessed * 1e3:9.2f} ms {guessed / found - 1:+7.0%}"
        )


def try_stage(bundle, index, call, values, device):
    """Return a stage's forward and backward seconds and its bytes. Add its results to `values`."""
    planned, ports = bundle.plan.stages[index], bundle.manifest.stages[index]
    Tensors(bundle, RandomWeights(bundle.interface), device).fill(module := bundle.stage(index))
    runner = StageRunner(module.train(), ports, planned, bundle.manifest.flags, (), device)
    trained = {
        port.value
        for stage in bundle.manifest.stages
        for port in stage.results
        if port.needs_grad & call.bit
    }

    def forward():
        inputs = {v: values[v] for v in ports.arguments.values() if v in values}
        inputs |= {v: inputs[v].clone().requires_grad_() for v in inputs.keys() & trained}
        return runner.forward(0, call, inputs, split=False)

    def backward():
        if planned.recompute:
            runner.recompute(0)
        runner.backward(0, seeds)

    sent = {port.value for port in ports.results if port.readers} | {call.variant.loss}
    values |= {value: result for value, result in forward().items() if value in sent}
    seeds = {
        p.value: torch.randn_like(values[p.value])
        for p in ports.results
        if p.value in sent & trained
    }
    backward()
    timeline = Timeline(device)
    for _ in range(PASSES):
        for work in (forward, backward):
            timeline.mark(work.__name__)
            work()
    seconds = [span.stop - span.start for span in timeline.finish()]

    def both():
        forward()
        backward()

    used = peak_bytes(both, (), device) - peak_bytes(lambda: None, (), device)
    return statistics.median(seconds[::2]), statistics.median(seconds[1::2]), used


def compare_stages(bundle, device):
    step = match(bundle.interface, (), whole_batch(bundle), training=True)
    step = dataclasses.replace(step, loss_only=True)
    call = split(bundle.plan, step, dict)[0].on(device, step.inputs)
    values, errors = take_totals(bundle.totals(), bundle.manifest, call, device), []
    print("\nStage  Forward, ms (error)  Backward, ms (error)  Beside its weights, MiB (error)")
    for index, stage in enumerate(bundle.plan.prediction.stages):
        found = try_stage(bundle, index, call, values, device)
        predicted = (
            stage.forward,
            stage.backward + stage.recomputation,
            stage.saved_bytes + stage.working_bytes,
        )
        errors.append([p / f - 1 for p, f in zip(predicted, found, strict=True)])
        shown = zip(found, (1e3, 1e3, 2**-20), errors[-1], strict=True)
        print(
            f"{index:5}", *(f"{each * scale:11.2f} ({error:+6.1%})" for each, scale, error in shown)
        )
    for name, each in zip(
        ("forward", "backward", "memory"), zip(*errors, strict=True), strict=True
    ):
        low, middle, high = (f"{pick(each):+.1%}" for pick in (min, statistics.median, max))
        print(f"Error in {name}: median {middle}, from {low} to {high}")


def profile_and_compare(root, device, sheet, out):
    name, shape, workload, count = (
        ("t5-3b", T5_3B, LONG, 16) if device.type == "cuda" else ("t5-tiny", SMALL, SHORT, 3)
    )
    model = folder_for(root, name, shape)
    given = {"dtype": "float32", "cache_graph": True, "progress": True, **workload}
    profile = autopart.profile(model, **given)
    label = "-".join(re.findall(r"[a-z0-9]+", profile.origin.device.lower()))
    files.write(profile, path := out / f"{name}.{label}.json")
    print(f"\nWrote {path}.")
    if sheet:
        compare_estimate(profile, autopart.profile(model, hardware=sheet, **given))
    else:
        print(f"\nNo data sheet is named {profile.origin.device}. Choose one with --hardware.")
    plan = autopart.partition(
        model, None, count, root / "bundle", profile=profile, force=True, **given
    )
    plans.print_summary(tables.console(), plan)
    compare_stages(Bundle(root / "bundle"), device)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all, by default")
    parser.add_argument("--out", type=Path, default=Path("profiles"), help="the profile's folder")
    parser.add_argument("--hardware", choices=DATA_SHEETS, help="if not this GPU's own data sheet")
    parser.add_argument("--work", type=Path, help="a folder that keeps the bundles and the caches")
    parser.add_argument("--cpu", action="store_true", help="tiny models, and no GPU")
    options, start = parser.parse_args(arguments), time.perf_counter()
    parts = options.parts or PARTS
    for unknown in set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown}. Choose from {', '.join(PARTS)}.")
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)
    elif not torch.cuda.is_available():
        parser.error("there is no GPU. --cpu tries the script without one.")
    gpus = [] if options.cpu else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device, passed = torch.device(gpus[0] if gpus else "cpu"), []
    sheet = origin_of(device, 1, 1).data_sheet
    hardware = options.hardware or (sheet and sheet.name)
    with tempfile.TemporaryDirectory() as temporary:
        root = options.work or Path(temporary)
        os.environ["AUTOPART_CACHE"] = str(root / "cache")
        small = folder_for(root, "t5-tiny", SMALL)
        if "gradients" in parts:
            passed += [check_gradients(small, root / d, dtype=d) for d in ("float32", "bfloat16")]
            passed.append(check_gradients(small, root / "autocast", autocast="bfloat16"))
            passed.append(check_one_process(small, [*gpus, "cpu", "cpu"][:2]))
        if "ranks" in parts and len(gpus) == 1:
            print("\nThere is one GPU, so transfers over NCCL are not tried.")
            passed.append(check_ranks(small, root / "ranks", 1))
        elif "ranks" in parts:
            passed.append(check_ranks(small, root / "ranks", 2))
        if modes := [mode for mode in ("eager", "compiled") if mode in parts]:
            passed.append(race(root, device, modes))
        if "profile" in parts:
            profile_and_compare(root, device, hardware, options.out)
        if "predictions" in parts:
            compare_steps(root, device, hardware)
    print(f"\nAll this took {time.perf_counter() - start:.0f} s.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
