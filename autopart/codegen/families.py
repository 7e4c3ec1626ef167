"""Naming a stage's classes, and joining those that differ only in their sizes."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from autopart.pysource.names import identifier, unique

_MOST_PARAMETERS = 4
_CALL = re.compile(r"\x02(\d+)\x02\(([^)]*)\)")
# A string, which is skipped, or a whole number.
_NUMBER = re.compile(
    r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?<![\w.])(?<!\de[-+])(\d+)(?![\w.])"""
)
_ARGUMENT_NAMES = {
    r"nn\.Linear\($": "in_features",
    r"nn\.Linear\(\S+, $": "out_features",
    r"nn\.Conv\dd\($": "in_channels",
    r"nn\.Conv\dd\(\S+, $": "out_channels",
    r"nn\.Conv\dd\(\S+, \S+, $": "kernel_size",
    r"range\($": "count",
}


@dataclasses.dataclass
class Class:
    stem: str
    body: str  # in which `reference(n)` stands for the name of class n
    settings: list[Mapping[str, int]]  # of each original module that it stands for


def reference(number: int) -> str:
    return f"\x02{number}\x02"


def define(classes: Sequence[Class], last: str, taken: Collection[str]) -> tuple[list[str], str]:
    """Return the definitions, and the body `last` with their names filled in."""
    heights: list[int] = []
    for each in classes:
        heights.append(1 + max((heights[int(n)] for n, _ in _CALL.findall(each.body)), default=0))
    calls: dict[int, tuple[str, list[str]]] = {}
    definitions: dict[int, str] = {}
    names = set(taken)

    def filled(body: str) -> str:
        def call(match: re.Match[str]) -> str:
            name, keywords = calls[int(match[1])]
            return f"{name}({', '.join(filter(None, [match[2], *keywords]))})"

        return _CALL.sub(call, body)

    for height in sorted(set(heights)):
        bodies = {n: filled(c.body) for n, c in enumerate(classes) if heights[n] == height}
        alike = collections.defaultdict(list)
        for number, body in bodies.items():
            alike[classes[number].stem, _NUMBER.sub(lambda m: "#" if m[1] else m[0], body)].append(
                number
            )
        for numbers in alike.values():
            joined = _joined([bodies[n] for n in numbers], [classes[n] for n in numbers])
            families = [(numbers, *joined)] if joined else [([n], bodies[n], [[]]) for n in numbers]
            for members, body, keywords in families:
                names.add(name := unique(identifier(classes[members[0]].stem), names))
                definitions[members[0]] = f"class {name}(nn.Module):\n{body}"
                calls |= {n: (name, own) for n, own in zip(members, keywords, strict=True)}
    return [definitions[number] for number in sorted(definitions)], filled(last)


def _joined(bodies: list[str], classes: list[Class]) -> tuple[str, list[list[str]]] | None:
    """Return one body with parameters for all, and the keywords that make each from it."""
    first = bodies[0]
    places = [match for match in _NUMBER.finditer(first) if match[1]]
    columns = list(
        zip(*([int(n) for n in _NUMBER.findall(body) if n] for body in bodies), strict=True)
    )
    setup_ends = first.find("\n\n") if first.startswith("    def __init__") else 0
    parameters: dict[tuple[int, ...], str] = {}
    stored: dict[str, None] = {}
    taken = set(re.findall(r"self\.(\w+)", first))
    body, done = "", 0
    for place, column in zip(places, columns, strict=True):
        if len(set(column)) == 1:
            continue
        in_setup = place.start() < setup_ends
        if column not in parameters:
            if not in_setup or len(parameters) == _MOST_PARAMETERS:
                return None
            name = _name(first[: place.start()], column, classes)
            parameters[column] = unique(identifier(name), {*taken, *parameters.values(), "index"})
        stored |= {} if in_setup else {parameters[column]: None}
        name = parameters[column]
        body += first[done : place.start()] + (name if in_setup else f"self.{name}")
        done = place.end()
    formals = "".join(f", {name}: int" for name in parameters.values())
    lines = "".join(f"\n        self.{name} = {name}" for name in stored)
    body = (body + first[done:]).replace(") -> None:", f"{formals}) -> None:", 1)
    keywords = [
        [f"{name}={column[at]}" for column, name in parameters.items()] for at in range(len(bodies))
    ]
    return body.replace("super().__init__()", f"super().__init__(){lines}", 1), keywords


def _name(before: str, column: tuple[int, ...], classes: list[Class]) -> str:
    """Name a size as the original modules do, or else by where it is used."""
    for name in classes[0].settings[0]:
        pairs = zip(classes, column, strict=True)
        if all(own.get(name) == size for each, size in pairs for own in each.settings):
            return name
    if keyword := re.search(r"(\w+)=$", before):
        return keyword[1]
    return next((n for pattern, n in _ARGUMENT_NAMES.items() if re.search(pattern, before)), "size")
