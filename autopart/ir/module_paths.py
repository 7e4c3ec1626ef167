"""Paths of modules, such as `encoder.block.3`. The model itself has the empty path.

A *list member* is a module whose name is a number. Code that loops over blocks, or compiles one
graph for all that are alike, goes by that, since it needs the list itself. The planner's *blocks*
(`solve/cost/blocks.py`) go by data flow instead, so that `layer1` and `layer2` count too.
"""


def is_within(path: str, parent: str) -> bool:
    """Say whether a module path is the parent's or lies below it."""
    return not parent or path == parent or path.startswith(parent + ".")


def is_number(name: str) -> bool:
    """Say whether a child's name is an index, as `nn.ModuleList` would spell it."""
    return name.isascii() and name.isdigit() and str(int(name)) == name


def is_list_member(path: str) -> bool:
    return is_number(path.rpartition(".")[2])


def list_members(path: str) -> list[str]:
    """Return the list members among a module and its ancestors, outermost first."""
    names = path.split(".")
    return [".".join(names[:end]) for end, name in enumerate(names, start=1) if is_number(name)]


def block_index(path: str) -> int | None:
    """Return the number of the innermost list member that a module is, or lies in."""
    return next((int(name) for name in reversed(path.split(".")) if is_number(name)), None)
