"""A plan as one self-contained HTML page, with no script."""

from collections.abc import Mapping, Sequence

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from autopart.ir import units
from autopart.ir.plan import Plan
from autopart.ir.schedule import WORDS, Event
from autopart.report import advice, drawing, layouts, words

GENERATOR = "autopart-page"

_MOST_COLOURED = 2**19  # characters of source; colours make it four times as large


def page(
    plan: Plan,
    events: Sequence[Event],
    sources: Mapping[int, str],
    profile: str = advice.UNKNOWN_PROFILE,
) -> str:
    """Return the page's HTML. `sources` are the stage files, where the plan has a bundle."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autopart.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": units.format_bytes,
        "seconds": units.format_seconds,
        "short": units.format_count,
        "percent": lambda share: f"{100 * share:.3f}%",
        "colour": drawing.device_colour,
    }
    devices = plan.prediction.devices
    peak = max(device.peak_memory for device in devices)
    limit = max(map(plan.usable_memory, range(plan.pp_size)))
    used = {event.action.kind for event in events}
    is_coloured = sum(map(len, sources.values())) <= _MOST_COLOURED
    return environment.get_template("page.html.jinja").render(
        generator=GENERATOR,
        plan=plan,
        prediction=plan.prediction,
        words=words,
        layouts=layouts,
        advice=advice,
        profile=profile,
        kinds=[kind for kind in devices[0].memory if any(d.memory.get(kind) for d in devices)],
        # A limit far above the peak would leave nothing to see of the kinds.
        memory_scale=max(peak, limit) if limit < 4 * peak else 1.25 * peak or 1,
        block_map=drawing.block_map(plan),
        tracks=drawing.tracks(plan, events),
        columns=drawing.COLUMNS,
        ticks=drawing.ticks(drawing.span(plan, events)),
        actions={kind: name for kind, name in WORDS.items() if kind in used},
        sources={
            index: _coloured(text) if is_coloured else text for index, text in sources.items()
        },
    )


def _coloured(source: str) -> Markup:
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))
