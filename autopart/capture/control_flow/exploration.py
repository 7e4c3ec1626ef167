"""Deciding what becomes of each branch on data that is not inside an opaque module.

A branch around at most one layer becomes an `if` in the stage. A larger one becomes two variants if
it depends on the inputs alone. Otherwise the longer side is captured, and guarded.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from autopart.capture.control_flow import branches
from autopart.capture.control_flow.branches import MismatchError, Region
from autopart.capture.model.stacks import Stacks
from autopart.capture.passes.dependence import mark_local
from autopart.capture.trace.decisions import EndlessError, Outcomes, Site
from autopart.capture.trace.exporting import TraceError
from autopart.capture.trace.variant_graph import VariantGraph
from autopart.errors import CaptureError
from autopart.ir.graph import Op

_MOST_VARIED_SITES = 2


class BranchExplorer:
    """Traces one call again and again, with other answers to its questions on data."""

    def __init__(self, trace: Callable[[Outcomes], VariantGraph], stacks: Stacks) -> None:
        self._trace, self._stacks = trace, stacks
        self._traced: dict[Outcomes, VariantGraph | CaptureError] = {}

    def variants(self) -> list[VariantGraph]:
        return list(self._explore(self._first_to_run(), ()))

    def _variant(self, outcomes: Outcomes) -> VariantGraph:
        if outcomes not in self._traced:
            try:
                self._traced[outcomes] = self._trace(outcomes)
            except CaptureError as error:
                self._traced[outcomes] = error
        found = self._traced[outcomes]
        if isinstance(found, CaptureError):
            raise found
        return found

    def _first_to_run(self) -> Outcomes:
        """Answer no, except where the model then raises, as after `assert tensor.all()`."""
        outcomes = Outcomes()
        while True:
            try:
                self._variant(outcomes)
                return outcomes
            except TraceError as error:
                site = error.last_site
                if site is None or site in outcomes.usual or not error.is_raised_by_model:
                    raise
                outcomes = outcomes.switched(site)

    def _with_longer_sides(self, outcomes: Outcomes, settled: tuple[Site, ...]) -> Outcomes:
        seen = set(settled)
        while site := next((s for s in self._variant(outcomes).sites if s not in seen), None):
            seen.add(site)
            base = self._variant(outcomes)
            try:
                every_other = ((site, time) for time in range(0, base.sites.count(site), 2))
                other = self._variant(outcomes.flipping(every_other))
                if len(other.ops) > len(base.ops):
                    self._variant(outcomes.switched(site))
                    outcomes = outcomes.switched(site)
            except CaptureError as error:
                if isinstance(error.__cause__, EndlessError):
                    raise
        return outcomes

    def _explore(self, outcomes: Outcomes, settled: tuple[Site, ...]) -> Iterator[VariantGraph]:
        """`settled` are the sites whose other side is another variant's."""
        regions = self._all_at_once(outcomes, settled)
        outcomes = outcomes if regions else self._with_longer_sides(outcomes, settled)
        base = self._variant(outcomes)
        mark_local(base)
        guards = branches.guards_of(base)
        sites = [site for site in dict.fromkeys(base.sites) if site not in settled]
        joined = list(sites) if regions else []
        checks: set[Site] = set()
        varied: list[Site] = []
        for site in (site for site in sites if site not in joined):
            try:
                regions = self._with_regions(outcomes, regions, [site], joined)
                joined.append(site)
            except TraceError as error:
                checks |= {site} if error.is_raised_by_model else set()
            except (MismatchError, CaptureError):
                own = (at for at, each in zip(guards, base.sites, strict=True) if each == site)
                is_local = all(base.ops[at].scope == "local" for at in own)
                if is_local and len(settled) + len(varied) < _MOST_VARIED_SITES:
                    varied.append(site)

        others = []
        for index, site in enumerate(varied):
            try:
                found = self._explore(outcomes.switched(site), (*settled, *varied[: index + 1]))
                others += [dataclasses.replace(d, cases=(*d.cases, str(site))) for d in found]
            except CaptureError:
                varied[index] = Site("", 0, 0)
        variant = branches.joined(base, regions)
        variant.coupled, variant.mixing, variant.row_axes = [], set(), {}
        variant.values, variant.state = list(variant.values), dict(variant.state)
        variant.guards += [
            guard
            for tried, other in self._traced.items()
            if isinstance(other, VariantGraph) and tried.usual == outcomes.usual
            if tried.flipped and {site for site, _ in tried.flipped} <= set(joined)
            for guard in other.guards
        ]
        self._settle_guards(variant, joined, checks, {*settled, *varied})
        yield from (variant, *others)

    def _all_at_once(self, outcomes: Outcomes, settled: tuple[Site, ...]) -> dict[int, Region]:
        """Return every site's regions if they come out right together, which takes fewer traces."""
        sites = [
            site for site in dict.fromkeys(self._variant(outcomes).sites) if site not in settled
        ]
        with contextlib.suppress(MismatchError, CaptureError):
            regions = self._with_regions(outcomes, {}, sites, []) if len(sites) > 1 else {}
            if all(len(region.taken) >= len(region.other) for region in regions.values()):
                return regions
        return {}

    def _with_regions(
        self, outcomes: Outcomes, known: dict[int, Region], sites: list[Site], joined: list[Site]
    ) -> dict[int, Region]:
        """Add some sites' regions, from traces that flip every other one of their decisions."""
        base, regions = self._variant(outcomes), dict(known)
        numbers = collections.defaultdict(list)
        for number, site in enumerate(base.sites):
            numbers[site].append(number)
        own = [number for number, site in enumerate(base.sites) if site in sites]

        def flipping(chosen: list[int]) -> VariantGraph:
            times = ((base.sites[n], numbers[base.sites[n]].index(n)) for n in chosen)
            return self._variant(outcomes.flipping(times))

        patterns = [own[first::2] for first in range(min(len(own), 2))]
        for pattern in patterns:
            regions |= branches.find_regions(base, flipping(pattern), pattern)
        for number in own:
            self._check_size(base, regions[number])
        # Sides that each work alone might not together, as where Python counts the dropped layers.
        halves = [n for s in sites for n in numbers[s][: max(2, len(numbers[s]) // 2)]]
        if len(own) > 1:
            patterns.append(halves)
        if joined:
            patterns.append([n for site in (*joined, *sites) for n in numbers[site][::2]])
        variant = branches.joined(base, regions)
        for pattern in patterns:
            try:
                branches.check_agreement(variant, flipping(pattern))
            except CaptureError as error:
                raise MismatchError from error
        return regions

    def _check_size(self, base: VariantGraph, region: Region) -> None:
        home = base.calls[base.ops[region.taken.start - 1].call].path
        for side in (base.ops[region.taken.start : region.taken.stop], region.other):
            paths = (path for call in {op.call for op in side} for path in base.paths_to(call))
            if self._stacks.count_layers(paths, home) > 1:
                raise MismatchError

    def _settle_guards(
        self, variant: VariantGraph, joined: list[Site], checks: set[Site], varied: set[Site]
    ) -> None:
        """Drop the guards that have become an `if`, and give the others their messages."""
        ops: list[Op | None] = list(variant.ops)
        variant.assumed = []
        for at, site in zip(branches.guards_of(variant), variant.sites, strict=True):
            op = variant.ops[at]
            where = f"{variant.calls[op.call].path or 'the model'} ({site})"
            if site in checks:
                message = f"A check in {where} has failed."
            else:
                message = f"The branch in {where} took the side that was not captured."
                if site not in varied and site not in joined:
                    variant.assumed.append(where)
            arguments = op.arguments | {"message": message, "is_check": site in checks}
            ops[at] = None if site in joined else replace(op, arguments=arguments)
        variant.ops = list(filter(None, ops))
