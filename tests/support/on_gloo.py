"""Many cases on one set of real gloo ranks, since starting those takes longest."""

import functools
import traceback
import warnings

import torch

import autopart
from autopart.ops.fixed_draws import FixedDraws
from autopart.runtime.launch.job import Job
from autopart.runtime.launch.local_ranks import run_locally
from tests.support import parity


def on_gloo(ranks, works, folder):
    """Return for each name what `works[name](transport)` gave on each rank."""
    run_locally(Job(functools.partial(_run, works, folder), ranks, "cpu", timeout=120, threads=1))
    paths = [folder / f"rank{rank}.pt" for rank in range(ranks)]
    by_rank = [torch.load(path, weights_only=False) for path in paths]
    return {name: [own[name] for own in by_rank] for name in works}


def _run(works, folder, transport):
    found = {}
    for name, work in works.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                found[name] = work(transport)
        except Exception:
            raise RuntimeError(f"In the case {name}:\n{traceback.format_exc()}") from None
    torch.save(found, folder / f"rank{transport.rank}.pt")


def assert_layouts_match(ranks, cases, root):
    """Each case is a model, a function that gives batches, and the options of a plan."""
    works, batches = {}, {}
    for number, (name, (model, batch_of, options)) in enumerate(cases.items()):
        parity.split(model, batch_of(2, 12, 0), folder := root / str(number), ranks, **options)
        parity.assert_tidy(folder)
        batches[name] = batch_of(5, 11, 3)  # neither the rows nor the tokens divide evenly
        works[name] = stepping(folder, model, batches[name])
    for name, by_rank in on_gloo(ranks, works, root).items():
        try:
            assert_steps_match(by_rank, cases[name][0], batches[name])
        except AssertionError as error:
            error.add_note(f"In the case {name}.")
            raise


def stepping(folder, model, batch):
    """Return the work for `assert_steps_match`."""
    return functools.partial(_steps, folder, model.state_dict(), batch)


def _steps(folder, weights, batch, transport):
    pipe = autopart.Pipeline(folder, weights, transport=transport)
    found = {}
    with FixedDraws():
        found["output"] = dict(parity.results_of(pipe.eval().predict(batch)))
        for training in (False, True):
            pipe.train(training).zero_grad()
            found[training] = pipe.step(batch), dict(pipe.full_gradients())
        pipe.step(batch)
        found["twice"] = dict(pipe.full_gradients())
    found["norm"] = pipe.clip_grad_norm_(1e-3)
    found["clipped"] = dict(pipe.full_gradients())
    return found


def assert_steps_match(by_rank, model, batch):
    """Every rank has the unsplit model's outputs, loss and gradients, also summed and clipped."""
    for training in (False, True):
        output, loss, expected = parity.reference(model, batch, training)
        expected = {name: each for name, each in expected.items() if each is not None}
        for found in by_rank:
            parity.close(found[training], (loss, expected))
            if not training:
                parity.assert_same_outputs(found["output"], dict(parity.results_of(output)))
    norm = 2 * torch.nn.utils.get_total_norm(expected.values())
    for found in by_rank:
        parity.close(found["twice"], {name: 2 * each for name, each in expected.items()}, 2)
        parity.close(found["norm"], norm)
        parity.close(found["clipped"], {n: 2e-3 / norm * g for n, g in expected.items()}, 1e-2)
