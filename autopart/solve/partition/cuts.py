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
    allowed: dict[str, list[int]]  # at each granularity up to the one asked for
    forced: list[int]
    between_blocks: list[int]  # for the baselines, which ignore the user's limits


def find_cut_points(chain: Chain, blocks: list[int], options: PlanOptions) -> CutPoints:
    calls, spans = chain.profile.calls, chain.spans
    possible = possible_cuts(chain)
    inside_blocks = {at for block in blocks for at in spans[block][1:]}
    # The test of a branch around a module stays with it.
    starts = {call: _start_with_test(chain, call, possible) for call in spans}
    block_ends = {end for block in blocks for end in (starts[block], spans[block].stop)}
    module_ends = {end for call, span in spans.items() for end in (starts[call], span.stop)}
    between_blocks = sorted(possible & (block_ends if blocks else module_ends))

    permitted = set(possible)
    for pattern in options.keep_whole:
        for call in _matching(chain, pattern, "--keep-whole"):
            permitted.difference_update(spans[call][1:])
    target, unkept = TARGETS[options.target], set(permitted)
    if target.cuts == "between layers":
        permitted &= between_layers(chain, blocks)
    forced = set()
    for pattern in options.cut_before:
        for call in _matching(chain, pattern, "--cut-before"):
            position, path = starts[call], calls[call].path
            if position not in unkept:
                raise AutopartError(f"Cannot cut before {path}: {_why_not(position, possible)}.")
            if position not in permitted:
                raise AutopartError(f"Cannot cut before {path}: {target.title} cuts {target.cuts}.")
            forced.add(position)

    # The first and last op of a block are often shared with a list or a stack around it.
    outside = {
        at for at in module_ends - inside_blocks if at in block_ends or _is_shallow(chain, at)
    }
    levels = {"block": outside, "module": module_ends, "op": permitted}
    wanted = GRANULARITIES[: GRANULARITIES.index(options.granularity) + 1]
    allowed = {level: sorted(levels[level] & permitted | forced) for level in wanted}
    return CutPoints(allowed, sorted(forced), between_blocks)


def between_layers(chain: Chain, blocks: list[int]) -> set[int]:
    """Return where each block starts, and where the last one ends."""
    possible = possible_cuts(chain)
    starts = {_start_with_test(chain, block, possible) for block in blocks}
    return possible & {*starts, *(chain.spans[block].stop for block in blocks[-1:])}


def _start_with_test(chain: Chain, call: int, possible: set[int]) -> int:
    start = at = chain.spans[call].start
    parent = chain.profile.calls[call].parent
    while at > 0 and at not in possible and chain.nodes[at - 1].call == parent:
        at -= 1
        if chain.weights_at[at]:
            return start
    return at if at in possible else start


def _is_shallow(chain: Chain, position: int) -> bool:
    """Say whether a layer with weights starts here, as a final norm or a head does."""
    starting = (span for span in chain.spans.values() if span.start == position)
    return any(chain.weights_at[at] for span in starting for at in span)


def possible_cuts(chain: Chain) -> set[int]:
    profile = chain.profile
    activations = profile.activations
    possible = {
        position
        for position in range(1, len(chain))
        if all(activations[value].sendable for value in chain.live[position])
    }
    for call, span in chain.spans.items():
        if not profile.calls[call].divisible:
            possible.difference_update(span[1:])
    # A buffer that the forward pass changes lives on one stage, with every view of it.
    aliases = {value: value for value, weight in profile.weights.items() if weight.written}
    touching: dict[int, list[int]] = {value: [] for value in aliases}
    for at, node in enumerate(chain.nodes):
        for value in aliases.keys() & node.inputs:
            touching[aliases[value]].append(at)
        for value in node.outputs:
            if (base := activations[value].view_of) is not None and base in aliases:
                aliases[value] = aliases[base]
    for users in filter(None, touching.values()):
        possible.difference_update(range(users[0] + 1, users[-1] + 1))
    return possible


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
        if not any(
            pattern in named or fnmatch.fnmatchcase(named[0], pattern) for named in classes.items()
        ):
            raise _unknown(option, pattern, classes)


def _unknown(option: str, pattern: str, classes: Mapping[str, str]) -> AutopartError:
    ending = [path for path in classes if path.endswith(f".{pattern}")][:1]
    nearest = (
        f" Did you mean {ending[0]!r}?"
        if ending
        else suggestion(pattern, {*classes, *classes.values()})
    )
    return AutopartError(
        f"{option} {pattern}: the model calls no module or class of that name."
        + (nearest or " `print(model)` lists them.")
    )


def _why_not(position: int, possible: set[int]) -> str:
    if position == 0:
        return "nothing comes before it"
    if position in possible:
        return "it is inside a module named by --keep-whole"
    return "a branch on data, a value of unknown size or a changing buffer spans that place"
