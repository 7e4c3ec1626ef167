"""A builder of PipelineStages and their schedule."""

import textwrap

from autopart.export import builder
from autopart.export.request import ExportRequest, Written
from autopart.solve.schedule.orders import classic_name, work_in

_CLASSES = {
    "1f1b": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "interleaved": "ScheduleInterleaved1F1B",
}


def write(job: ExportRequest) -> Written:
    pipeline, actions = job.candidate.pipeline, job.candidate.actions
    name = classic_name(pipeline, actions)
    if name == "1f1b" and pipeline.microbatches < pipeline.pp_size:
        name = "searched"  # torch's class refuses so few
    usage = [
        f"# torchrun --nproc-per-node {len(job.plan.cluster.devices)} train.py",
        builder.import_line(job),
        "",
        "torch.distributed.init_process_group()",
        "pipe = split.Pipeline(weights, device)",
        "optimizer = torch.optim.AdamW(pipe.parameters(), fused=True)",
        "for batch in batches:",
        "    optimizer.zero_grad()",
        "    loss = pipe.step(batch)",
        "    optimizer.step()",
    ]
    orders = (" ".join(f"{a.stage}{a.kind}{a.microbatch}" for a in own) for own in work_in(actions))
    text = builder.source(
        job,
        "for_torch_pipelining.py",
        "torch.distributed.pipelining",
        usage,
        f"whose rows are a multiple of {pipeline.microbatches * job.plan.replicas}",
        SCHEDULE=_CLASSES.get(name, "_PipelineScheduleRuntime"),
        ORDERS=[] if name in _CLASSES else list(map(_in_short_lines, orders)),
    )
    return Written(text, usage)


def _in_short_lines(text: str) -> builder.Verbatim:
    return builder.Verbatim("\n".join(map(repr, textwrap.wrap(text, 80, drop_whitespace=False))))
