"""A stored plan -> the files that show it."""

import os
from pathlib import Path

from autopart.errors import AutopartError, FileError
from autopart.ir import files
from autopart.ir.manifest import MANIFEST_FILE, Manifest, stage_file
from autopart.ir.plan import Plan
from autopart.report import page, traces
from autopart.report.advice import UNKNOWN_PROFILE
from autopart.solve import stored
from autopart.solve.explain.timeline import timeline


def check_destinations(html: Path | None, trace: Path | None) -> None:
    if html and trace and html.resolve() == trace.resolve():
        raise FileError(f"--html and --trace are both {html}. Give two names.")
    if html:
        files.check_holds(html, page.GENERATOR, "page of autopart's")
    if trace:
        files.check_holds(trace, "traceEvents", "trace")


def profile_for_advice(path: Path, given: str | None) -> str:
    """Return what `autopart plan` should be given, to plan again for the plan at `path`."""
    if given:
        return given
    found = stored.profile_paths(stored.read_unchecked(path), path)
    return os.path.normpath(found[0]) if found else UNKNOWN_PROFILE


def write(plan: Plan, path: Path, html: Path | None, trace: Path | None, profile: str) -> None:
    """Write the page, the trace or both. `path` is where the plan was read from."""
    if plan.generation and (html or trace):
        raise AutopartError(
            "A plan for generation has no fixed order to draw. Leave out --html and --trace."
        )
    events = timeline(plan) if html or trace else []
    if html:
        sources = _sources(plan, path if path.is_dir() else path.parent)
        files.write_text(page.page(plan, events, sources, profile), html)
    if trace:
        files.write_json(traces.simulated(plan, events), trace, indent=None)


def _sources(plan: Plan, folder: Path) -> dict[int, str]:
    """Return the stage files as they are on disk, if they are this plan's."""
    manifest = folder / MANIFEST_FILE
    if not manifest.is_file() or files.read(Manifest, manifest).layout != plan.layout:
        return {}
    paths = {index: folder / stage_file(index) for index in range(len(plan.stages))}
    return {i: path.read_text("utf-8", "replace") for i, path in paths.items() if path.is_file()}
