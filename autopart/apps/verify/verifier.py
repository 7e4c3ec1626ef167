"""Running the same batch through the original model and through real ranks."""

import contextlib
import copy
import dataclasses
import functools
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from autopart.apps.verify import stale_steps
from autopart.apps.verify.comparison import compare, widened
from autopart.apps.verify.run_conditions import Conditions
from autopart.apps.verify.trials import Results, Trial, results_of, step_results, trials_for
from autopart.apps.verify.verify_rank import run_trials
from autopart.errors import AutopartError, RankError, first_line
from autopart.frontend import lora, sources
from autopart.frontend.batches import map_leaves
from autopart.frontend.example_batches import in_plain_containers, with_rows
from autopart.frontend.model_with_loss import ModelWithLoss
from autopart.frontend.sources import Original
from autopart.ir.sizes import BATCH, evaluate
from autopart.ir.units import counted
from autopart.ir.verdict import Check, Verdict
from autopart.ops.autocast import Autocast
from autopart.ops.fixed_draws import FixedDraws
from autopart.process.quiet import quietly
from autopart.process.threads import threads_for, using_threads
from autopart.runtime.engine.calls import MatchedCall, match
from autopart.runtime.engine.microbatches import split
from autopart.runtime.engine.ports import take_totals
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
    """Compare a bundle with `original`, or with its recorded source. `step` shows the progress."""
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
    # The ranks read a checkpoint that the bundle names by themselves, as they will in a real run.
    has_checkpoint = sources.has_own_weights(bundle.source) or bool(bundle.source.weights)
    reads_checkpoint = has_checkpoint and original is None and not (weights or bundle.source.lora)
    with step("Building the original model"):
        original = _with_weights(bundle, original, weights)
    if bundle.plan.generation:
        with step("Generating"):
            return _of_generation(bundle, original.model, reads_checkpoint, on_gpu, timeout)
    with step("Making a batch"):
        model = ModelWithLoss(original.model, original.loss_fn, original.batch)
        fullest = model.named(next(iter(original.other_batches), original.batch))
        trials = _trials(bundle, fullest, is_synthetic=bool(original.source.task))
        overlapping = _overlapping(bundle, fullest, is_synthetic=bool(original.source.task))
    call, *_ = (match(bundle.interface, (), trial.inputs, trial.training) for trial in trials)

    conditions = Conditions.of(bundle, original.model)
    facts = [f"{counted(ranks, 'rank')} on {'NCCL' if on_gpu else 'gloo'}"]
    facts += [f"{name} {size}" for name, size in call.sizes.items()]
    if original.source.kind == "folder" and not (
        sources.has_own_weights(original.source) or original.source.weights or weights
    ):
        facts.append("random weights")
    with tempfile.TemporaryDirectory(prefix="autopart-") as temporary:
        folder, saved = Path(temporary), None
        if not reads_checkpoint:
            torch.save(original.model.state_dict(), saved := folder / "weights.pt")
        plain = (
            list(map(_in_plain_containers, trials)),
            overlapping and _in_plain_containers(overlapping),
        )
        work = functools.partial(
            run_trials, bundle.folder.resolve(), saved, *plain, folder, conditions
        )
        try:
            with step(f"Running {facts[0]}"):
                run_locally(Job(work, ranks, "cuda" if on_gpu else "cpu", timeout))
        except RankError as error:
            return Verdict(", ".join(facts), (), str(error))
        # Another thread count rounds differently, which BatchNorm on few rows magnifies.
        with step("Comparing with the original"), using_threads(threads_for(ranks)):
            reference, checks = _Reference(bundle, model, conditions), list[Check]()

            def saved_as(number: int) -> list[Any]:
                paths = (folder / f"{number}.{rank}.pt" for rank in range(ranks))
                return [torch.load(path, mmap=True, weights_only=True) for path in paths]

            for number, trial in enumerate(trials):
                checks += reference.checks(trial, saved_as(number))
            if overlapping:
                by_rank, (rates, *_) = zip(*saved_as(len(trials)), strict=True)
                checks += reference.stale_checks(overlapping, by_rank, stale_steps.Rates(*rates))
                facts.append(f"--stale-rule {bundle.plan.stale_rule}")
    return Verdict(", ".join(facts), tuple(checks))


def _in_plain_containers(trial: Trial) -> Trial:
    return trial._replace(inputs=in_plain_containers(trial.inputs))


def _overlapping(bundle: Bundle, named: dict[str, Any], is_synthetic: bool) -> Trial | None:
    """Return one microbatch for the steps of an asynchronous plan."""
    interface = bundle.interface
    if not bundle.plan.staleness:
        return None
    if is_synthetic and BATCH in interface.sizes:
        named = with_rows(interface, named, min(interface.sizes[BATCH], _rows(bundle)))
    steps = [each for each in trials_for(interface, named, False) if each.backward]
    return max(steps, key=lambda each: (each.training, len(each.inputs)), default=None)


def _of_generation(
    bundle: Bundle, model: Any, reads_checkpoint: bool, on_gpu: bool, timeout: float
) -> Verdict:
    from autopart.apps.verify import generation  # it imports Transformers

    (request, tokens), ranks = generation.trial_for(bundle, model), len(bundle.plan.cluster.devices)
    setting = f"{counted(ranks, 'rank')} on {'NCCL' if on_gpu else 'gloo'}, "
    setting += (
        f"{counted(len(request.input_ids), 'prompt')}, {counted(len(tokens) + 1, 'new token')}"
    )
    with tempfile.TemporaryDirectory(prefix="autopart-") as temporary:
        saved = None if reads_checkpoint else Path(temporary, "weights.pt")
        if saved:
            torch.save(model.state_dict(), saved)
        work = functools.partial(
            generation.logits_of_pipeline, bundle.folder.resolve(), saved, request, tokens
        )
        try:
            found = run_locally(Job(work, ranks, "cuda" if on_gpu else "cpu", timeout))
        except RankError as error:
            return Verdict(setting, (), str(error))
    dtype = Conditions.of(bundle, model).coarsest_dtype
    checks = (
        compare(
            f"{name}: logits",
            {"logits": own},
            [{"logits": torch.tensor(found[name])}],
            dtype,
            False,
        )
        for name, own in generation.logits_of_original(model, bundle, request, tokens).items()
    )
    return Verdict(setting, tuple(checks))


def _rows(bundle: Bundle) -> int:
    """Return enough rows for every planned microbatch, and unless it accumulates, one more."""
    count = bundle.plan.schedule.microbatches * bundle.plan.replicas
    return bundle.plan.rows if _accumulates(bundle) else count + 1


def _accumulates(bundle: Bundle) -> bool:
    return not bundle.plan.gathers and any(each.coupled for each in bundle.interface.variants)


def _trials(bundle: Bundle, named: dict[str, Any], is_synthetic: bool) -> list[Trial]:
    interface = bundle.interface
    call = match(interface, (), named, interface.variants[0].training)
    if BATCH in call.sizes:
        if _accumulates(bundle) and is_synthetic:
            # Gradient accumulation is the oracle only if the microbatches have as many labels each.
            named = with_rows(interface, named, min(call.rows, interface.sizes[BATCH]))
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
    draw = torch.Generator().manual_seed(0)
    for value, tensor in bundle.interface.state.items():
        if tensor.in_checkpoint and (weights or lora.plain_name(tensor.name) in names):
            own[tensor.name].copy_(tensors.get(value).detach())
            tensors.loaded.clear()
        if is_recorded and not weights and bundle.source.lora and ".lora_B." in tensor.name:
            own[tensor.name].normal_(std=0.01, generator=draw)  # at zero, A would get no gradient
    return dataclasses.replace(original, model=model)


def _short(bundle: Bundle, name: str, planned: int | None) -> int | None:
    """Return a shorter length if the bundle takes one, which also tests that it does."""
    sizes = bundle.interface.sizes
    guards = [guard for variant in bundle.interface.variants for guard in variant.guards]
    if planned is None or sizes.get(name) != planned or planned <= _SHORT[name]:
        return planned
    is_taken = all(evaluate(guard, sizes | {name: _SHORT[name]}) for guard in guards)
    return _SHORT[name] if is_taken else planned


class _Reference:
    """The original model, which runs each trial in this process."""

    def __init__(self, bundle: Bundle, model: ModelWithLoss, conditions: Conditions) -> None:
        self._bundle, self._interface, self._plan = bundle, bundle.interface, bundle.plan
        self._model, self._conditions = model, conditions
        self._device = bundle.interface.device_type or "cpu"
        model.model.to(self._device)

    def checks(self, trial: Trial, by_rank: list[Results]) -> Iterator[Check]:
        try:
            expected = self._results(self._model, trial, in_float32=False)
        except Exception as error:
            raise AutopartError(
                f"The original model fails on the test batch: {first_line(error)}"
            ) from error
        if not trial.training or (self._plan.replicas > 1 and not self._plan.gathers):
            expected.pop("buffers", None)  # each replica keeps statistics of its own rows
        for kind, tensors in expected.items():
            if not tensors:
                continue
            copies = [results[kind] for results in by_rank if kind in results]
            if self._interface.autocast_dtypes:
                tensors, *copies = map(widened, (tensors, *copies))
            dtype, are_gradients = self._conditions.coarsest_dtype, kind == "gradients"
            may_excuse = are_gradients and dtype in ("float16", "bfloat16")
            exact = functools.partial(self._float32_gradients, trial) if may_excuse else dict
            yield compare(f"{trial.label}: {kind}", tensors, copies, dtype, are_gradients, exact)

    def stale_checks(
        self, trial: Trial, by_rank: Sequence[Results], rates: stale_steps.Rates
    ) -> Iterator[Check]:
        """This changes the original's weights, so it comes last."""
        original, label = self._model.model, f"{stale_steps.STEPS} stale steps"
        original.train(trial.training).zero_grad()

        def forward() -> tuple[Tensor, Callable[[float], object]]:
            _, loss = self._run(self._model, trial.inputs, in_float32=False)
            return loss, lambda factor: loss.requires_grad and (loss * factor).backward()

        trained = {name: each for name, each in original.named_parameters() if each.requires_grad}
        model: Any = types.SimpleNamespace(parameters=trained, forward=forward)
        if stale_steps.needs_stages(self._bundle):
            device, label = torch.device(self._device), f"{label} of the stages"
            model = stale_steps.Stages(self._bundle, original.state_dict(), trial, device)
        conditions = self._conditions
        with quietly(), conditions.kernels(), FixedDraws():
            expected = stale_steps.by_the_rule(self._bundle, model, rates, conditions.loss_scale)
        for kind, tensors in expected.items():
            copies, dtype = [results[kind] for results in by_rank], conditions.coarsest_dtype
            yield compare(f"{label}: {kind}", tensors, copies, dtype, kind != "losses")

    def _float32_gradients(self, trial: Trial) -> dict[str, Any]:
        wide = copy.copy(self._model)
        wide.model = copy.deepcopy(wide.model).float()
        try:
            return self._results(wide, trial, in_float32=True)["gradients"]
        except RuntimeError:  # the model runs only in its own dtypes
            return {}

    def _results(self, model: ModelWithLoss, trial: Trial, in_float32: bool) -> Results:
        model.model.train(trial.training).zero_grad()
        call = match(self._interface, (), trial.inputs, trial.training)
        if call.variant.loss is None:
            model = model.without_loss()
        run = functools.partial(self._run, model, in_float32=in_float32)
        grad_mode = torch.set_grad_enabled(trial.backward)
        with grad_mode, quietly(), self._conditions.kernels(), FixedDraws():
            if not trial.backward:
                return {"outputs": results_of(run(trial.inputs)[0])}
            losses = []
            for part in self._accumulated(call):
                own = {
                    given.path: part.inputs[given.name].contiguous()
                    for given in part.variant.inputs
                }
                _, loss = run(map_leaves(own.get, trial.inputs))
                losses.append(loss * part.rows / call.rows)
                if loss.requires_grad:
                    (losses[-1] * self._conditions.loss_scale).backward()
        gradients = {name: each.grad for name, each in model.model.named_parameters()}
        return step_results(sum(losses), gradients, model.model)

    def _run(
        self, model: ModelWithLoss, inputs: dict[str, Any], in_float32: bool
    ) -> tuple[Any, Any]:
        def moved(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            is_widened = in_float32 and leaf.is_floating_point()
            return (leaf.float() if is_widened else leaf).to(self._device)

        with Autocast("" if in_float32 else self._interface.autocast, self._device):
            return model.call(map_leaves(moved, copy.deepcopy(inputs)))

    def _accumulated(self, call: MatchedCall) -> list[MatchedCall]:
        """Return the microbatches where a step is gradient accumulation, or else the whole call."""
        if not call.variant.coupled or self._plan.gathers:
            return [call]

        def totals_of(whole: MatchedCall) -> dict[int, Any]:
            cpu, totals = torch.device("cpu"), self._bundle.totals()
            assert totals is not None
            Tensors(self._bundle, self._model.model.state_dict(), cpu).fill(totals)
            return take_totals(
                totals.train(whole.variant.training), self._bundle.manifest, whole, cpu
            )

        return split(self._plan, call, totals_of) or [call]
