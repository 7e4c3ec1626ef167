"""Megatron's layout string and the flags that go with it."""

import shlex

from autopart.export.request import ExportRequest, Written, as_flags
from autopart.ir.sizes import BATCH
from autopart.solve.targets.layer_stack import layers_by_stage, tied_head


def write(job: ExportRequest) -> Written:
    plan, model = job.plan, job.candidate.model
    counts = map(len, layers_by_stage(model.chain, model.blocks, job.candidate.specs))
    layout = "E" + "|".join("t" * count if count < 3 else f"t*{count}" for count in counts) + "L"
    flags: dict[str, object] = {
        "pipeline-model-parallel-size": plan.pp_size,
        "pipeline-model-parallel-layout": layout,
        "tensor-model-parallel-size": plan.tensor_parallel if plan.tensor_parallel > 1 else None,
        "sequence-parallel": plan.tensor_parallel > 1,
        "use-distributed-optimizer": plan.shard == "optimizer",
        "overlap-grad-reduce": plan.replicas > 1,
        "num-layers": len(model.blocks),
        "micro-batch-size": plan.sizes.get(BATCH, 1),
        "global-batch-size": plan.rows,
        "seq-length": plan.sizes.get("seq"),
        # Megatron has no autocast. These compute in 16 bits too, and update float32 copies.
        "bf16": (plan.autocast or plan.dtype) == "bfloat16",
        "fp16": (plan.autocast or plan.dtype) == "float16",
        "untie-embeddings-and-output-weights": not tied_head(model.chain, model.blocks),
        # A replica's ranks are then neighbours, as they are in the plan.
        "use-tp-pp-dp-mapping": plan.replicas > 1,
    }
    if recomputed := max(len(stage.recomputed_blocks) for stage in plan.stages):
        flags["recompute-granularity"], flags["recompute-method"] = "full", "block"
        flags["recompute-num-layers"] = recomputed
    lines = as_flags(flags)
    launcher = f"torchrun --nproc-per-node {len(plan.cluster.devices)} pretrain_gpt.py"
    usage = [f"{launcher} \\", *(f"    {shlex.join(line)} \\" for line in lines), '    "$@"']
    if plan.compiled:
        usage.insert(0, "# Megatron has no flag for torch.compile. It runs its own fused kernels.")
    return Written("".join(shlex.join(line) + "\n" for line in lines), usage)
