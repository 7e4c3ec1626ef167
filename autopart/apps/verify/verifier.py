"""Running the same batch through the original model and through real ranks."""

import contextlib
import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.apps.verify.comparison import compare, widened
from autopart.apps.verify.run_conditions import Conditions
from autopart.apps.verify.trials import Trial, results_of, trials_for
from autopart.apps.verify.verify_rank import run_trials
from autopart.errors import AutopartError, RankError, first_line
from autopart.frontend import sources
from autopart.frontend.batches import map_leaves
from autopart.frontend.example_batches import in_plain_containers, rows_of, with_rows
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.frontend.sources import Original
from autopart.ir.sizes import BATCH, evaluate
from autopart.ir.verdict import Check, Verdict
from autopart.ops import autocast
from autopart.ops.fixed_draws import FixedDraws
from autopart.process.quiet import quietly
from autopart.process.threads import threads_for, using_threads
from autopart.runtime.engine.calls import match, split_rows
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from autopart.runtime.loading.bundle import Bundle
from autopart.runtime.loading.tensors import Tensors

_MOST_RANKS = 32
_SHORT = {"seq": 24, "target": 11}  # lengths that keep a run on the CPU quick


def verify(
    bundle: Bundle,
    original: Original | None,
    weights: str,
    timeout: float,
    step: Callable[[str], contextlib.AbstractContextManager[Any]],
) -> Verdict:
    """Compare outputs, loss, gradients and buffers. `original` defaults to the bundle's source."""
    ranks = len(bundle.plan.cluster.devices)
    if ranks > _MOST_RANKS:
        raise AutopartError(
            f"verify starts a process for each device, up to {_MOST_RANKS}, and this "
            f"bundle has {ranks}."
        )
    only = bundle.interface.device_type
    on_gpu = torch.cuda.device_count() >= ranks and only != "cpu"
    if only == "cuda" and not on_gpu:
        raise AutopartError(
            f"The stages hold what the model does on cuda, so verify needs {ranks} GPUs, and this "
            f"host has {torch.cuda.device_count()}."
        )
    bundle.pipeline()  # a damaged stage file is reported before any long work
    # Where the bundle names a checkpoint the ranks read that themselves, as they will in a real
    # run.
    has_checkpoint = sources.has_own_weights(bundle.source) or bool(bundle.source.weights)
    reads_checkpoint = has_checkpoint and original is None and not weights
    with step("Building the original model"):
        original = _with_weights(bundle, original, weights)
        subject = ModelWithLoss(original.model, original.loss_fn, original.batch)
        fullest = subject.named(next(iter(original.other_batches), original.batch))
        trials = _trials(bundle, fullest, made_up=bool(original.source.task))
    call, *_ = (match(bundle.interface, (), trial.named, trial.training) for trial in trials)

    conditions = Conditions.of(bundle, original.model)
    facts = [f"{ranks} rank{'s' * (ranks > 1)} on {'NCCL' if on_gpu else 'gloo'}"]
    facts += [f"{name} {size}" for name, size in call.sizes.items()]
    if original.source.kind == "folder" and not (
        sources.has_own_weights(original.source) or original.source.weights or weights
    ):
        facts.append("random weights")
    with tempfile.TemporaryDirectory(prefix="autopart-") as temporary:
        folder, saved = Path(temporary), None
        if not reads_checkpoint:
            torch.save(original.model.state_dict(), saved := folder / "weights.pt")
        plain = [trial._replace(named=in_plain_containers(trial.named)) for trial in trials]
        work = functools.partial(
            run_trials, bundle.folder.resolve(), saved, plain, folder, conditions
        )
        try:
            with step(f"Running {facts[0]}"):
                run_locally(Job(work, ranks, "cuda" if on_gpu else "cpu", timeout))
        except RankError as error:
            return Verdict(", ".join(facts), (), str(error))
        # Another thread count rounds differently, which BatchNorm on few rows magnifies.
        with step("Comparing with the original"), using_threads(threads_for(ranks)):
            original.model.to(_device_of_original(bundle))
            checks = [
                c
                for number, trial in enumerate(trials)
                for c in _check(bundle, subject, trial, conditions, folder, number)
            ]
    return Verdict(", ".join(facts), tuple(checks))


def _rows(bundle: Bundle) -> int:
    """Return enough rows for every planned microbatch, and unless rows are coupled, one more."""
    count = bundle.plan.schedule.microbatches * bundle.plan.replicas
    return bundle.plan.rows if _is_coupled(bundle) else count + 1


def _is_coupled(bundle: Bundle) -> bool:
    return any(variant.coupled for variant in bundle.interface.variants)


def _trials(bundle: Bundle, named: dict[str, Any], made_up: bool) -> list[Trial]:
    interface = bundle.interface
    call = match(interface, (), named, interface.variants[0].training)
    if BATCH in call.sizes:
        if _is_coupled(bundle) and made_up:
            # Gradient accumulation is the oracle only if the microbatches have as many labels each.
            named = rows_of(interface, named, range(min(call.rows, interface.sizes[BATCH])))
        named = with_rows(interface, named, _rows(bundle))
    return trials_for(interface, named, bundle.plan.inference)


def _with_weights(bundle: Bundle, original: Original | None, weights: str) -> Original:
    """Return the original on the CPU, as a copy that is ours to run, with its weights."""
    is_recorded = original is None
    if original is None:
        source = replace(bundle.source, weights=weights or bundle.source.weights)
        if source.kind == "object":
            raise AutopartError(
                "This bundle was made from a model in memory. "
                "Give one with --model file.py:function, "
                "or call autopart.verify(folder, model, batch)."
            )
        if source.task:
            source = replace(
                source,
                seq_len=_short(bundle, "seq", source.seq_len),
                target_len=_short(bundle, "target", source.target_len),
            )
        original, weights = sources.build(source, weights=True, rows=_rows(bundle)), source.weights
        model = original.model.cpu()
    else:
        model = copy.deepcopy(original.model).cpu()
    # Read as the ranks will: all of a given checkpoint, or else only a head that may be new.
    names = bundle.constants() if is_recorded and sources.has_own_weights(original.source) else {}
    tensors, own = Tensors(bundle, weights or None, torch.device("cpu")), model.state_dict()
    for value, tensor in bundle.interface.state.items():
        if tensor.in_checkpoint and (weights or tensor.name in names):
            own[tensor.name].copy_(tensors.get(value).detach())
            tensors.loaded.clear()
    return dataclasses.replace(original, model=model)


def _short(bundle: Bundle, name: str, planned: int | None) -> int | None:
    """Return a shorter length if the bundle takes one, which also tests that it does."""
    sizes = bundle.interface.sizes
    guards = [guard for variant in bundle.interface.variants for guard in variant.guards]
    if planned is None or sizes.get(name) != planned or planned <= _SHORT[name]:
        return planned
    return (
        _SHORT[name]
        if all(evaluate(guard, sizes | {name: _SHORT[name]}) for guard in guards)
        else planned
    )


def _check(
    bundle: Bundle,
    subject: ModelWithLoss,
    trial: Trial,
    conditions: Conditions,
    folder: Path,
    number: int,
) -> Iterator[Check]:
    try:
        with quietly(), conditions.kernels():
            expected = _expected(bundle, subject, trial, conditions.loss_scale)
    except Exception as error:
        raise AutopartError(
            f"The original model fails on the test batch: {first_line(error)}"
        ) from error
    files = [folder / f"{number}.{index}.pt" for index in range(len(bundle.plan.cluster.devices))]
    found = [torch.load(path, mmap=True, weights_only=True) for path in files]
    for kind, tensors in expected.items():
        # Each replica keeps statistics of its own rows.
        if tensors and (kind != "buffers" or (trial.training and bundle.plan.replicas == 1)):
            copies = [results[kind] for results in found if kind in results]
            if bundle.interface.autocast_dtypes:
                tensors, *copies = map(widened, (tensors, *copies))
            label, dtype = f"{trial.label}: {kind}", conditions.coarsest_dtype
            if kind == "gradients" and dtype in ("float16", "bfloat16"):
                exact = functools.partial(_float32_gradients, bundle, subject, trial, conditions)
                yield compare(label, tensors, copies, dtype, True, exact)
            else:
                yield compare(label, tensors, copies, dtype, kind == "gradients")


def _float32_gradients(
    bundle: Bundle, subject: ModelWithLoss, trial: Trial, conditions: Conditions
) -> dict[str, Any]:
    """Return nothing if the model runs only in its own dtypes."""
    wide = copy.copy(subject)
    wide.model = copy.deepcopy(subject.model).float()
    try:
        with quietly(), conditions.kernels():
            return _expected(bundle, wide, trial, conditions.loss_scale, is_wide=True)["gradients"]
    except RuntimeError:
        return {}


def _device_of_original(bundle: Bundle) -> str:
    return bundle.interface.device_type or "cpu"


def _expected(
    bundle: Bundle, subject: ModelWithLoss, trial: Trial, loss_scale: float, is_wide: bool = False
) -> dict[str, dict[str, Any]]:
    model = subject.model.train(trial.training)
    model.zero_grad()
    call = match(bundle.interface, (), trial.named, trial.training)
    if call.variant.loss is None:
        subject = subject.without_loss()
    device = _device_of_original(bundle)

    def run(named: dict[str, Any]) -> tuple[Any, Tensor | None]:
        def moved(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return (leaf.float() if is_wide and leaf.is_floating_point() else leaf).to(device)

        own = map_leaves(moved, copy.deepcopy(named))
        with autocast.Autocast("" if is_wide else bundle.interface.autocast, device):
            return subject.call(own)

    with FixedDraws(), torch.set_grad_enabled(trial.backward):
        if not trial.backward:
            return {"outputs": results_of(run(trial.named)[0])}
        losses = []
        for rows in (
            split_rows(bundle.plan, call.rows) if call.variant.coupled else [range(call.rows)]
        ):
            loss = run(rows_of(bundle.interface, trial.named, rows))[1]
            assert loss is not None
            losses.append(loss * len(rows) / call.rows)
            if loss.requires_grad:
                (losses[-1] * loss_scale).backward()
    return {
        "loss": results_of({"loss": sum(losses)}),
        "gradients": {
            n: p.grad if p.grad is None else p.grad.cpu() for n, p in model.named_parameters()
        },
        "buffers": {name: buffer.cpu() for name, buffer in model.named_buffers()},
    }
