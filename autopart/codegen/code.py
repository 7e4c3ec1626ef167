"""Pieces of Python source that know when they need parentheses."""

import ast
import dataclasses
import enum

from autopart.pysource.names import is_identifier, quoted


class Binding(enum.IntEnum):
    """How tightly an expression holds together."""

    CONDITIONAL = enum.auto()
    OR_ELSE = enum.auto()
    NOT = enum.auto()
    COMPARISON = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    AND = enum.auto()
    SUM = enum.auto()
    PRODUCT = enum.auto()
    UNARY = enum.auto()
    POWER = enum.auto()
    ATOM = enum.auto()


OPERATORS = {
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "is"), Binding.COMPARISON),
    "|": Binding.OR,
    "^": Binding.XOR,
    "&": Binding.AND,
    "**": Binding.POWER,
    **dict.fromkeys(("+", "-"), Binding.SUM),
    **dict.fromkeys(("*", "/", "//", "%", "@"), Binding.PRODUCT),
}


@dataclasses.dataclass(frozen=True)
class Code:
    text: str
    binding: Binding = Binding.ATOM
    # For `base[a, b]`, its parts, so that further slicing can join the same brackets.
    subscript: tuple["Code", tuple[str, ...]] | None = None

    def __str__(self) -> str:
        return self.text

    def operand(self, least: int = Binding.ATOM) -> str:
        return self.text if self.binding >= least else f"({self.text})"


def binary(left: Code, symbol: str, right: Code) -> Code:
    binding = OPERATORS[symbol]
    chains = binding not in (Binding.COMPARISON, Binding.POWER)
    return Code(
        f"{left.operand(binding + (not chains))} {symbol} {right.operand(binding + 1)}", binding
    )


def negated(test: Code) -> Code:
    """Return the opposite of a test. A comparison is not turned round, which NaN would mind."""
    if test.binding == Binding.NOT:
        return Code(test.text.removeprefix("not "), Binding.COMPARISON)
    return Code(f"not {test.operand(Binding.COMPARISON)}", Binding.NOT)


def parsed(text: str) -> Code:
    node = ast.parse(text, mode="eval").body
    if isinstance(node, ast.BinOp):
        binding = Binding.SUM if isinstance(node.op, ast.Add | ast.Sub) else Binding.PRODUCT
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        binding = Binding.UNARY
    else:
        is_atom = isinstance(node, ast.Name | ast.Constant | ast.Call | ast.Attribute)
        binding = Binding.ATOM if is_atom else Binding.CONDITIONAL
    return Code(ast.unparse(node), binding)


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if is_identifier(name) else f"getattr({owner}, {quoted(name)})"
