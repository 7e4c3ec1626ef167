"""Where a cut may fall, and where one must."""

import dataclasses
import fnmatch
from collections.abc import Mapping

from autopart.errors import AutopartError, suggestion
from autopart.ir.targets import TARGETS
from autopart.solve.cost.chain import Chain
from autopart.solve.plan_options import PlanOptions

GRANULARITIES = ("block", "module", "op")


@dataclasses.dataclass(frozen=True)
class CutPoints:
    """Positions in the chain."""

    allowed: dict[str, list[int]]  # at each granularity up to the one asked for
    forced: list[int]
    between_blocks: list[int]  # for the baselines, which ignore the user's limits


def find_cut_points(chain: Chain, blocks: list[int], options: PlanOptions) -> CutPoints:
    calls, spans = chain.profile.calls, chain.spans
    possible = chain.possible_cuts
    inside_blocks = {at for block in blocks for at in spans[block][1:]}
    starts = {call: _start_with_test(chain, call) for call in spans}
    block_ends = {end for block in blocks for end in (starts[block], spans[block].stop)}
    module_ends = {end for call, span in spans.items() for end in (starts[call], span.stop)}
    between_blocks = sorted(possible & (block_ends if blocks else module_ends))

    permitted = set(possible)
    for pattern in options.keep_whole:
        for call in _matching(chain, pattern, "--keep-whole"):
            permitted.difference_update(spans[call][1:])
    target = TARGETS[options.target]
    by_target = between_layers(chain, blocks) if target.cuts == "between layers" else possible
    forced = set()
    for pattern in options.cut_before:
        for call in _matching(chain, pattern, "--cut-before"):
            position, path = starts[call], calls[call].path
            if position not in permitted:
                raise AutopartError(f"Cannot cut before {path}: {_why_not(position, possible)}.")
            if position not in by_target:
                raise AutopartError(f"Cannot cut before {path}: {target.title} cuts {target.cuts}.")
            forced.add(position)

    permitted &= by_target
    # The first and last op of a block are often shared with a list or a stack around it.
    outside = {
        at for at in module_ends - inside_blocks if at in block_ends or _starts_layer(chain, at)
    }
    levels = {"block": outside, "module": module_ends, "op": permitted}
    wanted = GRANULARITIES[: GRANULARITIES.index(options.granularity) + 1]
    allowed = {level: sorted(levels[level] & permitted | forced) for level in wanted}
    return CutPoints(allowed, sorted(forced), between_blocks)


def between_layers(chain: Chain, blocks: list[int]) -> frozenset[int]:
    """Return where each block starts, and where the last one ends."""
    starts = {_start_with_test(chain, block) for block in blocks}
    return chain.possible_cuts & {*starts, *(chain.spans[block].stop for block in blocks[-1:])}


def _start_with_test(chain: Chain, call: int) -> int:
    """Return where a call starts, or where the test does of a branch that it lies in."""
    possible = chain.possible_cuts
    start = at = chain.spans[call].start
    parent = chain.profile.calls[call].parent
    while at > 0 and at not in possible and chain.nodes[at - 1].call == parent:
        at -= 1
        if chain.weights_at[at]:
            return start
    return at if at in possible else start


def _starts_layer(chain: Chain, position: int) -> bool:
    """Say whether a layer with weights starts here, as a final norm or a head does."""
    starting = (span for span in chain.spans.values() if span.start == position)
    return any(chain.weights_at[at] for span in starting for at in span)


def _matching(chain: Chain, pattern: str, option: str) -> list[int]:
    """Return the calls that a class name, a module path or a glob of paths names."""
    calls = chain.profile.calls
    found = [
        call
        for call in chain.spans
        if pattern in (calls[call].class_name, calls[call].path)
        or fnmatch.fnmatchcase(calls[call].path, pattern)
    ]
    if not found:
        # A list of modules is never called itself, so it stands for its members.
        members = [call for call in chain.spans if calls[call].path.startswith(pattern + ".")]
        if members and option == "--cut-before":
            return [min(members, key=lambda call: chain.spans[call].start)]
        if any(pattern in (call.path, call.class_name) for call in calls):
            raise AutopartError(
                f"{option} {pattern}: that module does no work that could be placed."
            )
        raise _unknown(option, pattern, {call.path: call.class_name for call in calls})
    return found


def check_names(options: PlanOptions, classes: Mapping[str, str]) -> None:
    """Find a misspelt name before the model is captured. `classes` has each module's, by path."""
    given = {"--keep-whole": options.keep_whole, "--cut-before": options.cut_before}
    for option, pattern in ((flag, each) for flag, names in given.items() for each in names):
        matches = (fnmatch.fnmatchcase(path, pattern) for path in classes)
        if pattern not in (*classes, *classes.values()) and not any(matches):
            raise _unknown(option, pattern, classes)


def _unknown(option: str, pattern: str, classes: Mapping[str, str]) -> AutopartError:
    ending = next((path for path in classes if path.endswith(f".{pattern}")), None)
    names = {*classes, *classes.values()}
    nearest = f" Did you mean {ending!r}?" if ending else suggestion(pattern, names)
    return AutopartError(
        f"{option} {pattern}: the model calls no module or class of that name."
        + (nearest or " `print(model)` lists them.")
    )


def _why_not(position: int, possible: frozenset[int]) -> str:
    if position == 0:
        return "nothing comes before it"
    if position in possible:
        return "it is inside a module named by --keep-whole"
    return "a branch on data, a value of unknown size or a changing buffer spans that place"
