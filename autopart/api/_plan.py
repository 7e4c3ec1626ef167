"""`autopart.plan`: a profile -> the fastest plan that fits."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from autopart import solve
from autopart.api.options import (
    Devices,
    check_devices,
    device_flags,
    grouped,
    with_autocast,
    with_defaults_of,
)
from autopart.api.reading import profile_file, read_profile
from autopart.errors import AutopartError, first_line
from autopart.ir import files
from autopart.ir.files import StrPath
from autopart.ir.manifest import MANIFEST_FILE, PLAN_FILE
from autopart.ir.plan import Plan
from autopart.ir.profile import Profile
from autopart.ir.units import parse_count
from autopart.report.progress import step
from autopart.solve import stored

if TYPE_CHECKING:
    from collections.abc import Sequence


def plan(
    profile: Profile | StrPath,
    devices: int | None = None,
    out: StrPath | None = None,
    *,
    tokens: int | str | None = None,
    progress: bool = False,
    **options: Any,
) -> Plan:
    """Return the fastest plan that fits `devices` devices, and save it to `out` if it is given.

    It needs only the profile, or a bundle's folder, and neither the model nor torch. `options` are
    the command's flags as keywords. With `tokens`, such as "1B", the plan has the `hours` for them.
    """
    length = None if tokens is None else parse_count(tokens)
    costs = read_profile(profile)
    given = with_autocast(with_defaults_of(options, costs))
    hardware, planning = grouped(given, Devices, solve.PlanOptions)
    if out is not None:
        files.check_replaceable(Plan, out)
        stored.check_unedited(Path(out), "Give another name.")
        if Path(out).name == PLAN_FILE and Path(out).with_name(MANIFEST_FILE).exists():
            raise AutopartError(
                f"{out} belongs to a bundle's stage files. Save the plan elsewhere, and give it to "
                "`autopart partition MODEL --plan FILE`."
            )
    cluster = hardware.resolve(devices, costs.origin)
    with step("Solving", progress):
        chosen = solve.plan(costs, cluster, planning, device_flags(options)).for_tokens(length)
    if out is not None:
        source = (
            ""
            if isinstance(profile, Profile)
            else files.relative(profile_file(profile), Path(out).parent)
        )
        files.write(chosen.changed(profile=source), out)
    return chosen


def compare(profile: StrPath, counts: Sequence[int], **options: Any) -> dict[int, Plan | str]:
    """Return for each number of devices its plan, or the first line of why it has none."""
    costs, found, last = read_profile(profile), dict[int, Plan | str](), None
    for count in counts:
        check_devices(count)
    for count in counts:
        try:
            with step(f"Solving for {count}", True):
                found[count] = plan(costs, count, **options)
        except AutopartError as error:
            found[count], last = first_line(error), error
    if last and not any(isinstance(each, Plan) for each in found.values()):
        raise last
    return found
