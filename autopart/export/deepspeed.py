"""A builder of a DeepSpeed PipelineModule."""

from autopart.errors import AutopartError
from autopart.export import builder
from autopart.export.request import ExportRequest, Written


def write(job: ExportRequest) -> Written:
    usage = [
        f"# torchrun --nproc-per-node {len(job.plan.cluster.devices)} train.py",
        builder.import_line(job),
        "",
        "deepspeed.init_distributed()",
        "module = split.Pipeline(weights)",
        "optimizer = torch.optim.AdamW(module.parameters())",
        "engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=split.CONFIG)",
        "for batch in batches:",
        "    loss = engine.train_batch(split.microbatches(engine, batch))",
    ]
    scalars = (t.name for t in job.manifest.interface.state.values() if t.trainable and not t.shape)
    text = builder.source(
        job,
        "deepspeed.py.jinja",
        "DeepSpeed",
        usage,
        wire_dtype=_wire_dtype(job),
        scalar=next(scalars, ""),
    )
    return Written(text, usage)


def _wire_dtype(job: ExportRequest) -> str:
    """Return a dtype that holds every value that crosses a cut with a gradient."""
    dtypes = {job.plan.dtype}
    for first, last, port in builder.relayed_ports(job.manifest).values():
        if port.needs_grad and first < last:
            if "complex" in port.dtype:
                raise AutopartError(
                    f"DeepSpeed sends no complex gradients, and {port.name} leaves stage {first} "
                    "with one. Keep the cut away from it with --keep-whole."
                )
            dtypes.add(port.dtype)
    return dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
