"""A builder of a DeepSpeed PipelineModule."""

from autopart.errors import AutopartError
from autopart.export import builder
from autopart.export.request import ExportRequest, Written
from autopart.ir.sizes import BATCH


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
    plan, state = job.plan, job.manifest.interface.state
    config: dict[str, object] = {
        "train_micro_batch_size_per_gpu": plan.sizes.get(BATCH, 1),
        "gradient_accumulation_steps": plan.schedule.microbatches,
        "gradient_clipping": 0.0,
    }
    if plan.is_half:
        config["fp16" if plan.dtype == "float16" else "bf16"] = {"enabled": True}
    scalars = (tensor.name for tensor in state.values() if tensor.trainable and not tensor.shape)
    text = builder.source(
        job,
        "for_deepspeed.py",
        "DeepSpeed",
        usage,
        f"of at least {plan.schedule.microbatches * plan.replicas} rows",
        CONFIG=config,
        DTYPE=builder.Verbatim(f"torch.{plan.dtype}"),
        WIRE_DTYPE=builder.Verbatim(f"torch.{_wire_dtype(job)}"),
        UNCLIPPABLE=next(scalars, "") if plan.dtype == "float32" else "",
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
