"""The estimator and the simulator against runs that others measured on real GPUs.

    python -m benchmarks.published RUNS.csv [--profiles FOLDER] [--for megatron]

Each row becomes an ordinary Transformers config, and goes through `autopart.profile` and
`autopart.plan` with the row's GPU, split and schedule. Errors are the prediction over the
measurement, less one. A step includes the optimizer's update. Peak memory leaves out NCCL's
communicators, as torch's own figures do.

"Selective" recomputation is torchtitan's: all of a block's forward runs again, but for attention
and every second product. No plan has that, so those ops' estimated times are added to a plan
without recomputation, and its memory is not compared.

The columns: family (gpt, llama or t5), layers, hidden, heads, kv_heads, ffn, vocab, tied, seq,
dtype, flash, compiled_or_fused, gpu, gpus, pp, tp, dp, sharding, schedule, recompute, microbatch,
global_batch, step_seconds, peak_gib, split (each device's layers, as in 4/4/3) and note.
"""

import argparse
import collections
import csv
import itertools
import json
import re
import statistics
import tempfile
from pathlib import Path

from msgspec.structs import replace

import autopart
from autopart.ir.files import digest, read
from autopart.ir.hardware import DATA_SHEETS
from autopart.ir.plan import COMMUNICATORS
from autopart.ir.profile import Profile
from autopart.solve.cost.blocks import find_blocks
from autopart.solve.cost.chain import Chain
from autopart.solve.cost.op_times import as_run
from benchmarks.workloads import print_row

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
SCHEDULES = {"zb-1p": "zb-h1", "zb-2p": "zb-h2"}  # which have the same memory
SHARDS = {"none": "none", "zero1": "optimizer", "fsdp": "full"}
GPUS = {
    "A100": "a100-80gb",
    "H100-80GB": "h100",
    # Its memory is as its source says. Its lower power limit is not modelled.
    "H100-96GB-HBM2e-500W": replace(
        DATA_SHEETS["h100"], name="h100-hbm2e", reported_gib=95, memory_gb_per_s=2400
    ),
}
# The blocks, and the module that follows them.
PATHS = {
    "gpt": ("transformer.h", "transformer.ln_f"),
    "llama": ("model.layers", "model.norm"),
    "t5": ("encoder.block", "encoder.final_layer_norm"),
}
UNREPEATABLE = 0.15  # two runs of one row that differ by more cannot judge an estimate


def obstacle(row):
    """Say why autopart cannot express a row, or nothing if it can."""
    if int(row["pp"]) * int(row["tp"]) * int(row["dp"]) != int(row["gpus"]):
        return "context parallelism"
    if row["family"] not in PATHS or (row["family"] == "t5" and not is_one_stage(row)):
        return f"no config for a whole {row['family']}"
    return ""


def is_one_stage(row):
    """Whether the row timed the forward and backward of some blocks, and no whole step."""
    return not row["vocab"]


def noted(row, pattern, default):
    found = re.search(pattern, row["note"])
    return float(found[1]) if found else default


def config_of(row):
    layers, hidden, heads, ffn = (int(row[key]) for key in ("layers", "hidden", "heads", "ffn"))
    if is_one_stage(row):
        layers += 2  # one on either side of those that were timed
    common = {
        "vocab_size": int(row["vocab"] or 128),
        "tie_word_embeddings": row["tied"] != "0",
        "attn_implementation": "sdpa" if row["flash"] == "1" else "eager",
    }
    if row["family"] == "t5":
        sizes = {"d_model": hidden, "d_ff": ffn, "num_heads": heads, "num_layers": layers}
        width = int(noted(row, r"heads of (\d+)", hidden // heads))
        decoder = {"num_decoder_layers": 1, "decoder_start_token_id": 0}
        return common | sizes | decoder | {"model_type": "t5", "d_kv": width}
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    common |= sizes | {"max_position_embeddings": int(row["seq"])}
    if row["family"] == "llama":
        shared = {"num_key_value_heads": int(row["kv_heads"])}
        return common | shared | {"model_type": "llama", "intermediate_size": ffn}
    dropout = noted(row, r"dropout (\d+(?:\.\d+)?)", 0.0)
    dropouts = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    gelu = {"activation_function": "gelu_pytorch_tanh"}  # one kernel, as in those trainers
    return common | dropouts | gelu | {"model_type": "gpt2", "n_inner": ffn}


def is_divided(row):
    return int(row["tp"]) > 1 or row["sharding"] != "none"


def profile_of(row, folder):
    """Return the path of the row's profile, which rows with one model and microbatch share."""
    config = config_of(row)
    options = {
        "hardware": GPUS.get(row["gpu"], row["gpu"]),
        "dtype": DTYPES[row["dtype"]],
        "seq_len": int(row["seq"]),
        "microbatch_size": int(row["microbatch"]),
    }
    model = folder / digest([config, repr(options)])
    if not (model / "profile.json").exists():
        model.mkdir(parents=True, exist_ok=True)
        (model / "config.json").write_text(json.dumps(config))
        autopart.profile(model, out=model / "profile.json", cache_graph=True, **options)
    return model / "profile.json"


def cuts_of(row):
    blocks, after = PATHS[row["family"]]
    layers, devices = int(row["layers"]), int(row["pp"])
    if is_one_stage(row):
        return [f"{blocks}.1", f"{blocks}.{layers + 1}"]
    if chunks := int(noted(row, r"chunks=(\d+)", 0)):
        starts = (layers * stage // (devices * chunks) for stage in range(1, devices * chunks))
    elif row["schedule"] == "interleaved":  # the embedding, each layer and the head are stages
        starts = range(layers + 1)
    elif row["split"]:
        starts = itertools.accumulate(map(int, row["split"].split("/")[:-1]))
    else:
        starts = (layers * device // devices for device in range(1, devices))
    return [f"{blocks}.{start}" if start < layers else after for start in starts]


def predicted(row, folder, target):
    """Return the seconds and the GiB."""
    options = {
        "cut_before": cuts_of(row),
        "compile": row["compiled_or_fused"] == "1",
        "recompute": "always" if row["recompute"] == "full" else "never",
    }
    profile = profile_of(row, folder)
    if is_one_stage(row):
        plan = autopart.plan(profile, 3, schedule="gpipe", microbatches=1, **options)
        stage = plan.prediction.stages[1]
        return stage.forward + stage.backward + stage.recomputation, None
    # Those trainers fit these steps in their own ways, and only the time is compared.
    options |= {"memory": "1TiB"} if is_divided(row) else {}
    plan = autopart.plan(
        profile,
        int(row["gpus"]),
        replicas=int(row["dp"]),
        tensor_parallel=int(row["tp"]),
        shard=SHARDS[row["sharding"]],
        microbatches=int(row["global_batch"]) // int(row["microbatch"]),
        schedule=SCHEDULES.get(row["schedule"], row["schedule"] or "1f1b"),
        target=target,
        **options,
    )
    if row["recompute"] == "selective":
        again = selective_seconds(as_run(read(Profile, profile), options["compile"], ""))
        return plan.iteration_time + plan.schedule.microbatches * again, None
    peaks = (d.peak_memory - d.memory.get(COMMUNICATORS, 0) for d in plan.prediction.devices)
    return plan.iteration_time, max(peaks) / 2**30


def selective_seconds(profile):
    chain, seconds = Chain(profile), 0.0
    for block in find_blocks(chain):
        costs = [profile.costs[chain.nodes[at].cost] for at in chain.spans[block]]
        products = [cost for cost in costs if cost.deferrable and cost.products]
        cheap = [cost for cost in costs if not cost.is_attention and not cost.products]
        seconds += sum(cost.seconds[0] for cost in (*cheap, *products[1::2]))
    return seconds


def title(row):
    model = f"{row['family']} {row['layers']}x{row['hidden']}, {row['vocab'] or 'no'} words"
    batch = f"{row['global_batch']}/{row['microbatch']} x {row['seq']}"
    split = row["split"] if len(set(row["split"].split("/")[1:-1])) > 1 else ""
    recomputed = {"full": "recomputed", "selective": "selective"}.get(row["recompute"])
    divided = f"{row['sharding']}, tp {row['tp']}" if is_divided(row) else ""
    parts = model, batch, f"{row['gpus']} {row['gpu']}", row["schedule"], split, divided, recomputed
    return ", ".join(filter(None, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--profiles", type=Path, help="a folder that keeps them for the next run")
    parser.add_argument("--for", dest="target", default="", help="the trainer to simulate")
    options = parser.parse_args()
    with options.runs.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    left_out, errors = collections.defaultdict(list), collections.defaultdict(list)
    print_row("Run", "Measured s", "Predicted s", "Error", "Measured GiB", "Predicted GiB", "Error")
    print_row(*["---"] * 7)
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows:
            if reason := obstacle(row):
                left_out[reason].append(title(row))
                continue
            try:
                seconds, gib = predicted(row, options.profiles or Path(scratch), options.target)
            except autopart.AutopartError as error:
                left_out[str(error).splitlines()[0]].append(title(row))
                continue
            measured = float(row["step_seconds"])
            found = {"Step time": seconds / measured - 1}
            cells = [f"{measured:.3f}", f"{seconds:.3f}", f"{found['Step time']:+.1%}", "", "", ""]
            if row["peak_gib"] and gib:
                found["Peak memory"] = gib / float(row["peak_gib"]) - 1
                cells[3:] = row["peak_gib"], f"{gib:.1f}", f"{found['Peak memory']:+.1%}"
            print_row(title(row), *cells)
            again = noted(row, r"second run took (\d+(?:\.\d+)?)", measured)
            if abs(again / measured - 1) > UNREPEATABLE:
                reason = f"a second run took {again} s, which gives {seconds / again - 1:+.1%}"
                left_out[reason].append(title(row))
                continue
            for name, error in found.items():
                kind = "sharded or tensor-parallel" if is_divided(row) else "pipelines"
                errors[f"{name}, {kind}"].append(abs(error))
    print()
    for name, found in errors.items():
        middle = statistics.median(found)
        print(f"{name}: median {middle:.1%}, worst {max(found):.1%}, of {len(found)} rows")
    for reason, titles in left_out.items():
        print(f"\nNot counted: {reason}", *titles, sep="\n  ")


if __name__ == "__main__":
    main()
