"""The fields of torchtitan's ParallelismConfig, with each stage's modules in its naming."""

import json
import math

from autopart.export.request import ExportRequest, Written
from autopart.solve.schedule.orders import classic_name
from autopart.solve.targets.layer_stack import layers_by_stage

_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}


def write(job: ExportRequest) -> Written:
    plan, candidate = job.plan, job.candidate
    stages = layers_by_stage(candidate.model.chain, candidate.model.blocks, candidate.specs)
    names = [[f"layers.{number}" for number in numbers] for numbers in stages]
    names[0].insert(0, "tok_embeddings")
    names[-1] += ["norm", "lm_head"]
    schedule = classic_name(candidate.pipeline, candidate.actions)
    if schedule == "1f1b" and plan.schedule.microbatches == 1:
        schedule = "gpipe"  # the same order, whose class takes so few
    fields = {
        "pipeline_parallel_degree": plan.pp_size,
        "pipeline_parallel_schedule": _SCHEDULES[schedule],
        "pipeline_parallel_module_fqns_per_model_part": names,
        "num_pp_microbatches": plan.schedule.microbatches,
        "data_parallel_replicate_degree": 1 if plan.shard == "full" else plan.replicas,
        "data_parallel_shard_degree": plan.replicas if plan.shard == "full" else 1,
    }
    if plan.tensor_parallel > 1:
        fields["tensor_parallel_degree"] = plan.tensor_parallel
    recomputes = any(stage.recomputed_blocks for stage in plan.stages)
    usage = [
        "# In your config function. torchtitan drops names that it does not know, and keeps quiet.",
        f"assert len(config.model.layers) == {len(candidate.model.blocks)}",
        f"fields = json.loads(Path({str(job.out)!r}).read_text())",
        "config.parallelism = dataclasses.replace(config.parallelism, **fields)",
        f"config.training.num_tokens_per_microbatch_per_dp_rank = {math.prod(plan.sizes.values())}",
        f"config.activation_remat = {'FullActivationRematConfig()' if recomputes else None}",
    ]
    if (computed_in := plan.autocast or plan.dtype) in ("bfloat16", "float32"):
        usage.append(f"config.training.mixed_precision_param = {computed_in!r}")
    else:
        usage.append(f"# torchtitan has no {computed_in}, and computes in bfloat16 by default.")
    if plan.compiled:
        usage.append("# torchtitan compiles only the parts in config.model.local_compile_regions.")
    return Written(json.dumps(fields, indent=2) + "\n", usage)
