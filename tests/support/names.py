"""Finding the names in generated code that tell a reader nothing."""

import ast
import re

import torch

_VAGUE = re.compile(r"(result|output|value|source|self|total)_?\d*")
# These are ops too, and what the models themselves call those values.
_OWN = {"cos", "sin", "values", "embedding", "rows", "gate", "value", "attention"}


def is_meaningless(name):
    if re.search(r"_\d+$", name):
        return True
    is_op = hasattr(torch.ops.aten, name.rstrip("_")) and name != "input_"
    return name not in _OWN and (is_op or bool(_VAGUE.fullmatch(name)))


def meaningless_names(folder):
    """Return those in the stages' arguments and results and in pipeline.py, and all others."""
    interfaces, bodies = [], []
    for path in sorted(folder.glob("*.py")):
        tree = ast.parse(path.read_text())
        rows = re.findall(r"^(?:Takes|Returns| {7}) +(\w+)  ", ast.get_docstring(tree), re.M)
        interfaces += rows
        for method in ast.walk(tree):
            if isinstance(method, ast.FunctionDef) and method.name.startswith("forward"):
                nodes = list(ast.walk(method))
                names = [
                    n.id
                    for n in nodes
                    if isinstance(getattr(n, "ctx", None), ast.Store) and isinstance(n, ast.Name)
                ]
                names += [n.arg for n in nodes if isinstance(n, ast.arg) and n.arg != "self"]
                (interfaces if path.name == "pipeline.py" else bodies).extend(names)
    return [
        [name for name in names if is_meaningless(name) and name not in ("index", "device")]
        for names in (interfaces, bodies)
    ]
