"""The flags that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from autopart.errors import AutopartError
from autopart.ir.mesh import SHARDS
from autopart.ir.named_schedules import NAMED_SCHEDULES
from autopart.ir.periods import STALE_RULES
from autopart.ir.targets import EXPORTS, target_named
from autopart.ir.units import parse_count

F = TypeVar("F", bound=Callable[..., Any])
COUNT = click.IntRange(min=1)


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _switch(*names: str, help: str) -> Callable[[Any], Any]:
    """Left out, it is None, so that a resumed run keeps its own setting."""
    return click.option(*names, is_flag=True, default=None, help=help)


def _batch_axes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    try:
        return {name: int(axis) for name, axis in (text.rsplit("=", 1) for text in texts)}
    except ValueError:
        raise click.BadParameter("write it as NAME=AXIS, such as input_ids=0") from None


def _target(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    try:
        return text and target_named(text, EXPORTS).name
    except AutopartError as error:
        raise click.BadParameter(str(error)) from None


def _counts(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    try:
        return [] if text is None else sorted({int(count) for count in text.split(",")})
    except ValueError:
        raise click.BadParameter("write a number, or several as in 4,8,16") from None


def _count_or_auto(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def _count(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_count(text)
    except AutopartError as error:
        raise click.BadParameter(str(error)) from None


tokens = click.option(
    "--tokens", metavar="COUNT", callback=_count, help="Of a whole run, such as 1B, for its hours."
)
TARGET: dict[str, Any] = {"callback": _target, "metavar": f"[{'|'.join(EXPORTS)}]"}
workload = _together(
    click.option("--task", help="Such as causal-lm or classification. Read from the config."),
    click.option("--seq-len", type=COUNT, metavar="N", help="Tokens in a row.  [default: 128]"),
    click.option(
        "--target-len", type=COUNT, metavar="N", help="Tokens in a target.  [default: 32]"
    ),
    click.option(
        "--microbatch-size", type=COUNT, metavar="N", help="Rows in a microbatch.  [default: 1]"
    ),
    click.option(
        "--num-labels", type=COUNT, metavar="N", help="Classes of a new head, or 1 for a number."
    ),
    click.option(
        "--dtype",
        type=_choice("float32", "bfloat16", "float16"),
        help="Of weights and activations.",
    ),
    click.option(
        "--weights", metavar="CHECKPOINT", help="Use these, and build the model without any."
    ),
    click.option("--lora", type=COUNT, metavar="RANK", help="Train adapters, and freeze the rest."),
    click.option("--lora-alpha", type=float, metavar="X", help="[default: twice the rank]"),
    click.option("--lora-dropout", type=float, metavar="P", help="[default: 0]"),
    click.option(
        "--lora-target",
        "lora_targets",
        multiple=True,
        metavar="NAME[,NAME...]",
        help="Layers to adapt, such as q_proj.  [default: all linear ones]",
    ),
    click.option("--pack", is_flag=True, help="Also capture the call that `train --pack` makes."),
    click.option(
        "--batch-axis",
        "batch_axes",
        multiple=True,
        metavar="NAME=AXIS",
        callback=_batch_axes,
        help="An input's batch axis, where probing cannot tell.",
    ),
    click.option(
        "--other-batch",
        "other_batches",
        multiple=True,
        metavar="CALL",
        help="Another call to capture, such as 'input_ids, position_ids=int64[batch, seq]'.",
    ),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
    click.option(
        "--threads",
        type=COUNT,
        metavar="N",
        help="CPU threads to measure with.  [default: a rank's share of the cores]",
    ),
    click.option(
        "--cache/--no-cache", default=True, help="Reuse an earlier capture and measurement."
    ),
)
common = _together(
    click.option("--inference", is_flag=True, help="Forward passes only."),
    click.option(
        "--generate",
        is_flag=True,
        help="Generation with a key-value cache, for prompts of --seq-len.",
    ),
    click.option(
        "--max-new-tokens", type=COUNT, metavar="N", help="With --generate.  [default: 64]"
    ),
    click.option(
        "--autocast",
        type=_choice("bfloat16", "float16"),
        help="Compute in this dtype, under torch.autocast. The weights keep theirs.",
    ),
    click.option("--compile", is_flag=True, help="Run the stages under torch.compile."),
    click.option(
        "--coupled",
        type=_choice("accumulate", "exact"),
        help="Where rows affect each other: accumulate gradients, or get the whole batch's result.",
    ),
    click.option(
        "--hardware",
        metavar="NAME|FILE",
        help="Estimate for a GPU such as a100-80gb, or from your own data sheet.",
    ),
)
device_counts = click.option(
    "-n",
    "--devices",
    "counts",
    metavar="N[,N...]",
    callback=_counts,
    help="How many devices to use, or several numbers to compare.",
)
layout = _together(
    click.option(
        "--shard",
        type=_choice(*SHARDS, "auto"),
        help="What replicas divide: nothing, the optimizer's state (ZeRO-1), or all (FSDP).",
    ),
    click.option(
        "--tensor-parallel",
        metavar="N|auto",
        callback=_count_or_auto,
        help="Devices that share each stage's attention and feed-forward layers.",
    ),
    click.option(
        "--split-vocabulary/--no-split-vocabulary",
        default=None,
        help="Divide the embedding, the head and the loss over the pipeline's devices.",
    ),
)
solving = _together(
    click.option("--memory", metavar="SIZE", help="Of each device, such as 11GiB."),
    click.option(
        "--bandwidth", metavar="RATE", help="Between devices, such as 12GB/s or 10Gbit/s."
    ),
    click.option("--cluster", metavar="FILE", help="Hosts, devices and links, as JSON."),
    click.option(
        "--global-batch",
        type=COUNT,
        metavar="ROWS",
        help="Rows in a step. All degrees that are not given are then searched.",
    ),
    tokens,
    click.option("--microbatches", type=COUNT, metavar="M", help="In a step.  [default: 4 x N]"),
    click.option(
        "--optimizer",
        type=_choice("sgd", "adamw", "adafactor"),
        help="Whose state must fit.  [default: adamw]",
    ),
    click.option(
        "--replicas",
        metavar="R|auto",
        callback=_count_or_auto,
        help="Data-parallel copies of the pipeline.  [default: 1, or auto with --global-batch]",
    ),
    layout,
    click.option(
        "--granularity",
        type=_choice("op", "module", "block"),
        help="Where cuts may fall.  [default: op]",
    ),
    click.option(
        "--keep-whole",
        multiple=True,
        metavar="CLASS|PATH",
        help="Never cut inside this. Repeatable.",
    ),
    click.option(
        "--cut-before", multiple=True, metavar="MODULE", help="Always cut here. Repeatable."
    ),
    click.option("--schedule", type=_choice("auto", *NAMED_SCHEDULES), help="[default: auto]"),
    click.option(
        "--recompute",
        type=_choice("auto", "always", "never"),
        help="[default: auto, as memory forces]",
    ),
    click.option(
        "--staleness",
        type=click.IntRange(0, 1),
        metavar="0|1",
        help="With 1, steps overlap on weights that are an update old, which trains differently.",
    ),
    click.option(
        "--stale-rule",
        type=_choice(*STALE_RULES),
        help="Keep the older weights, or predict the newer ones.  [default: two-versions]",
    ),
    click.option("--for", "target", **TARGET, help="Solve within another trainer's limits."),
    click.option(
        "--time-limit",
        type=click.FloatRange(min=0, min_open=True),
        metavar="SECONDS",
        help="End the search early.",
    ),
)
timeout = click.option(
    "--timeout",
    type=click.FloatRange(min=1),
    default=600,
    metavar="SECONDS",
    help="How long a rank waits for another.  [default: 600]",
)
DATA: dict[str, Any] = {
    "metavar": "DATA",
    "help": "A file, a folder, or a data set's name on the hub.",
}
data = _together(
    click.option(
        "--input-column",
        "input_columns",
        multiple=True,
        metavar="NAME",
        help="What the model reads. Repeatable.",
    ),
    click.option("--subset", metavar="NAME", help="Of a data set that has several."),
    click.option("--split", metavar="NAME", help="Of a folder or a data set on the hub."),
    _switch("--header/--no-header", help="Whether a CSV or TSV file names its columns."),
    _switch("--quotes/--no-quotes", help="Whether its quotation marks enclose cells."),
    _switch("--skip-bad-rows", help="Leave out and count the rows that cannot be used."),
    _switch(
        "--chat/--no-chat",
        help="Put each text in the chat template.  [default: as the data suggests]",
    ),
    click.option("--stride", type=int, metavar="N", help="Tokens that a context's windows share."),
    click.option("--language", metavar="NAME", help="Of speech, such as en."),
    click.option("--prefix", metavar="TEXT", help="Put before each input, as T5 expects."),
    click.option("--max-length", type=COUNT, metavar="N", help="Cut longer rows to N tokens."),
    click.option("--encoding", metavar="NAME", help="Such as cp1252.  [default: UTF-8]"),
    click.option("--tokenizer", metavar="MODEL", help="A hub id or a folder, if not the model's."),
    click.option(
        "--batch-size", type=COUNT, metavar="N", help="Rows in a step.  [default: as planned]"
    ),
)
training = _together(
    click.option("--target-column", metavar="NAME", help="What the model should give."),
    click.option(
        "--rejected-column", metavar="NAME", help="The worse answer of a preference pair."
    ),
    _switch("--no-target", help="Learn the whole input, whatever other columns there are."),
    click.option("--dry-run", is_flag=True, help="Show how the data is read, and stop."),
    _switch("--pack/--no-pack", help="Fill each row with several examples."),
    click.option("--beta", type=float, metavar="X", help="Of DPO.  [default: 0.1]"),
    click.option("--steps", type=COUNT, metavar="N", help="Updates in all."),
    click.option(
        "--epochs", type=COUNT, metavar="N", help="Or passes over the data.  [default: 1]"
    ),
    click.option(
        "--lr", type=float, metavar="RATE", help="Peak learning rate.  [default: 1e-4 for adamw]"
    ),
    click.option(
        "--lr-schedule", type=_choice("linear", "cosine", "constant"), help="[default: linear]"
    ),
    click.option("--warmup-steps", type=int, metavar="N", help="[default: 0]"),
    click.option("--weight-decay", type=float, metavar="X", help="Of matrices.  [default: 0]"),
    click.option("--clip", type=float, metavar="NORM", help="0 for none.  [default: 1]"),
    click.option("--seed", type=int, metavar="N", help="[default: 0]"),
    click.option("--shuffle/--no-shuffle", default=None, help="[default: shuffle]"),
    click.option("--dropout/--no-dropout", default=None, help="[default: dropout]"),
    click.option("--from-scratch", is_flag=True, help="Start from random weights."),
    click.option("--eval-data", metavar="DATA", help="Rows to evaluate on."),
    click.option("--eval-split", metavar="NAME", help="Of --eval-data, or else of --data."),
    _switch("--eval-loss-only", help="Make no predictions, and so no scores."),
    _switch("--keep-best", help="Also keep the model with the best score, in OUT/best."),
    click.option(
        "--best-by", metavar="SCORE", help="Such as loss.  [default: the task's usual one]"
    ),
    _switch("--merge", help="Write a plain model, with the adapter added to its weights."),
    _switch("--tensorboard", help="Also log to OUT/tensorboard."),
    click.option(
        "--eval-every", type=COUNT, metavar="N", help="Steps.  [default: after each epoch]"
    ),
    click.option("--save-every", type=COUNT, metavar="N", help="Steps between checkpoints."),
    click.option("--resume", is_flag=True, help="Go on from the checkpoint in OUT."),
)
decoding = _together(
    click.option(
        "--max-new-tokens",
        type=COUNT,
        metavar="N",
        help="Of an answer.  [default: as planned, or 64]",
    ),
    click.option(
        "--temperature", type=float, metavar="T", help="Sample at this.  [default: greedy]"
    ),
    click.option("--top-p", type=float, metavar="P", help="Sample from this much probability."),
    click.option(
        "--top-k", type=int, metavar="K", help="Sample from so many tokens, or 0 for all."
    ),
    click.option("--beams", type=COUNT, metavar="N", help="For beam search.  [default: 1]"),
    click.option("--seed", type=int, metavar="N", help="Of the samples.  [default: 0]"),
)
weights = click.option(
    "--weights", metavar="CHECKPOINT", help="The weights, if not the model's own."
)
DEVICE = _choice("cpu", "cuda")
device = click.option("--device", type=DEVICE, help="[default: cuda if present]")
running = _together(
    weights,
    device,
    click.option(
        "--threads",
        type=COUNT,
        metavar="N",
        help="Of each rank.  [default: its share of the cores]",
    ),
    timeout,
)
