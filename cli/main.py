"""The commands. Each imports the library only when it runs, so that `--help` is instant."""

import functools
import json
import shlex
import sys
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autopart.errors import AutopartError, AutopartWarning, RankError

from . import flags

_FAILURE, _MISTAKE = 1, 2
_DEBUG_HELP = "Show tracebacks."


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="autopart")
@click.option("--debug", is_flag=True, help=_DEBUG_HELP)
def main(debug: bool) -> None:
    """Split an unmodified PyTorch model into the fastest pipeline that fits your devices.

    MODEL is a hub id, a Transformers folder, or file.py:function, where the function returns
    (model, example_batch).
    """


def _explained(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. No file is half written, so the command can be run again."
    if isinstance(error, OSError):
        path = f"{error.filename}: " if error.filename else ""
        return (
            f"Error: {path}{error.strerror or error}. Check the path, and that the disk has space."
        )
    return f"Error: {error}"


def _reporting_errors(function: Callable[..., None]) -> Callable[..., None]:
    @click.option("--debug", is_flag=True, help=_DEBUG_HELP)
    @functools.wraps(function)
    def command(debug: bool, **options: Any) -> None:
        debug = debug or click.get_current_context().find_root().params["debug"]
        with warnings.catch_warnings():
            if not debug:
                warnings.simplefilter("ignore")
                warnings.showwarning = lambda message, *_, **__: click.echo(
                    f"Warning: {message}", err=True
                )
            warnings.simplefilter("always", AutopartWarning)
            try:
                function(**options)
            except (AutopartError, OSError, KeyboardInterrupt) as error:
                if debug or isinstance(error, BrokenPipeError):  # click ends quietly on that
                    raise
                click.echo(_explained(error), err=True)
                sys.exit(_FAILURE if isinstance(error, RankError) else _MISTAKE)

    return command


@main.command()
@_reporting_errors
@click.argument("model")
@click.option("-o", "--out", metavar="DIR", help="The bundle's folder.  [default: generated/MODEL]")
@click.option("-n", "--devices", type=flags.COUNT, metavar="N", help="How many devices to use.")
@flags.solving
@flags.common
@flags.workload
@click.option("--profile", metavar="FILE", help="Use this profile instead of measuring.")
@click.option("--plan", metavar="FILE", help="Use this plan instead of solving.")
@click.option("--force", is_flag=True, help="Overwrite stage files that have been edited.")
def partition(model: str, out: str | None, **options: Any) -> None:
    """Capture, profile, solve and write the stage files."""
    from autopart import api
    from autopart.report import plans, tables

    chosen = api.partition(model, out=out, progress=True, cache_graph=True, **options)
    folder = out or api.default_folder(model)
    plans.print_summary(tables.console(), chosen, str(folder))
    click.echo(f"\nWrote {folder}. `autopart inspect` shows it, `autopart verify` checks it.")
    if chosen.target:
        click.echo(f"Next: autopart export {shlex.quote(str(folder))} --to {chosen.target}")


@main.command()
@_reporting_errors
@click.argument("model")
@click.option("-o", "--out", metavar="FILE", help="[default: profiles/MODEL.json]")
@click.option(
    "-n", "--devices", type=flags.COUNT, metavar="N", help="CPU ranks that will share a host."
)
@click.option(
    "--global-batch", type=flags.COUNT, metavar="ROWS", help="Rows in a step, for later plans."
)
@flags.layout
@flags.common
@flags.workload
def profile(model: str, out: str | None, **options: Any) -> None:
    """Measure each op of a model on this machine."""
    from autopart import api
    from autopart.report import tables, terminal

    out = out or f"profiles/{api.default_folder(model).name}.json"
    terminal.print_profile(
        tables.console(), api.profile(model, out=out, progress=True, cache_graph=True, **options)
    )
    click.echo(f"\nWrote {out}.")


@main.command()
@_reporting_errors
@click.argument("profile")
@click.option("-o", "--out", metavar="FILE", help="Save the plan.")
@flags.device_counts
@flags.solving
@click.option(
    "--microbatch-size",
    type=flags.COUNT,
    metavar="N",
    help="Rows in a microbatch.  [default: the profile's]",
)
@flags.common
def plan(profile: str, out: str | None, counts: list[int], **options: Any) -> None:
    """Find the fastest plan from a profile, without the model."""
    from autopart import api
    from autopart.report import plans, tables

    if len(counts) > 1:
        if out:
            raise AutopartError("-o saves one plan. Compare first, and then give one -n.")
        plans.print_comparison(tables.console(), api.compare(profile, counts, **options))
        return
    chosen = api.plan(profile, next(iter(counts), None), out, progress=True, **options)
    plans.print_plan(tables.console(), chosen, profile)
    if out:
        click.echo(f"\nWrote {out}.")


@main.command()
@_reporting_errors
@click.argument("path", metavar="DIR|PLAN", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--html", metavar="FILE", type=Path, help="Write a page that shows it all.")
@click.option("--trace", metavar="FILE", type=Path, help="Write the simulated step for Perfetto.")
@click.option("--profile", metavar="FILE", help="For an edited plan, if its own has moved.")
@flags.tokens
def inspect(
    path: Path,
    as_json: bool,
    html: Path | None,
    trace: Path | None,
    profile: str | None,
    tokens: int | None,
) -> None:
    """Show what runs where, at what cost, and what holds it back."""
    from autopart import api
    from autopart.api import inspection
    from autopart.report import figures, plans, tables
    from autopart.solve.explain.shortfall import check_fits

    inspection.check_destinations(html, trace)
    chosen = api.read_plan(path, profile).for_tokens(tokens)
    profile = inspection.profile_for_advice(path, profile)
    inspection.write(chosen, path, html, trace, profile)
    if as_json:
        click.echo(json.dumps(figures.figures(chosen, profile), indent=2))
    elif html or trace:
        plans.print_summary(tables.console(), chosen, profile)
        click.echo(f"\nWrote {' and '.join(map(str, filter(None, (html, trace))))}.")
    else:
        plans.print_plan(tables.console(), chosen, profile)
    check_fits(chosen)


@main.command()
@_reporting_errors
@click.argument("folder", metavar="DIR")
@click.option(
    "--model", metavar="MODEL", help="The original, if not the one that the bundle records."
)
@click.option("--weights", metavar="CHECKPOINT", help="The weights, if not the original's own.")
@flags.timeout
def verify(folder: str, **options: Any) -> None:
    """Compare the pipeline with the original model. Exits 1 on a mismatch."""
    from autopart import api
    from autopart.report import tables, terminal

    verdict = api.verify(folder, progress=True, **options)
    terminal.print_verdict(tables.console(), verdict)
    if not verdict.passed:
        sys.exit(_FAILURE)


@main.command()
@_reporting_errors
@click.argument("folder", metavar="DIR")
@click.option(
    "--steps", type=flags.COUNT, metavar="N", help="To time, after 2 to warm up.  [default: 5]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--trace", metavar="FILE", help="Write the timed steps for Perfetto or Chrome.")
@flags.weights
@click.option("--device", type=flags.DEVICE, help="[default: as profiled]")
@click.option(
    "--threads", type=flags.COUNT, metavar="N", help="Of each rank.  [default: as profiled]"
)
@flags.timeout
def bench(folder: str, as_json: bool, **options: Any) -> None:
    """Time a bundle on real ranks, beside what was predicted."""
    from autopart import api
    from autopart.report import measured, tables, terminal

    figures = measured.figures(api.bench(folder, progress=True, **options))
    if not api.is_first_rank():
        return
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        terminal.print_measurement(tables.console(), figures)


@main.command()
@_reporting_errors
@click.option(
    "-n",
    "--devices",
    type=flags.COUNT,
    default=2,
    metavar="N",
    help="Ranks to start, unless torchrun has.  [default: 2]",
)
@click.option("-o", "--out", metavar="FILE", help="For the cluster file.  [default: stdout]")
@flags.device
@flags.timeout
def links(out: str | None, **options: Any) -> None:
    """Measure the links between ranks, and write a cluster file."""
    from autopart import api
    from autopart.ir import files

    described = api.links(out=out, **options)
    if api.is_first_rank():
        click.echo(f"Wrote {out}." if out else files.dumps(described).rstrip())


@main.command()
@_reporting_errors
@click.argument("folder", metavar="DIR")
@click.option("-o", "--out", metavar="OUT", required=True, help="For the model and its log.")
@click.option("--data", required=True, **flags.DATA)
@flags.data
@flags.training
@flags.running
def train(folder: str, **options: Any) -> None:
    """Fine-tune on a data file, and write a Transformers checkpoint."""
    from autopart import api

    api.train(folder, **options)


@main.command()
@_reporting_errors
@click.argument("folder", metavar="DIR")
@click.option("-o", "--out", metavar="FILE", help="For the predictions.  [default: stdout]")
@click.option("--data", **flags.DATA)
@click.option("--prompt", metavar="TEXT", help="Answer this one text instead, as it is made.")
@flags.data
@flags.decoding
@flags.running
def run(folder: str, **options: Any) -> None:
    """Write a prediction for each row of a data file, as JSON Lines."""
    from autopart import api

    api.run(folder, **options)


@main.command()
@_reporting_errors
@click.argument("folder", metavar="DIR")
@click.option("--to", required=True, **flags.TARGET, help="The trainer.")
@click.option("-o", "--out", metavar="PATH", help="A file or a folder.  [default: beside DIR]")
@click.option("--force", is_flag=True, help="Overwrite a file that differs.")
def export(folder: str, **options: Any) -> None:
    """Hand a bundle's plan to another trainer."""
    from autopart import api

    path, usage = api.export_to(folder, **options)
    click.echo(f"Wrote {path}. To use it:\n\n{textwrap.indent(usage, '    ')}")
