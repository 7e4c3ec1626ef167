"""Code that cannot be captured, and is called as it is."""

from autopart.ir.files import Record

# In source, this stands for a block's number in its list, so that all blocks can share a class.
INDEX = "\x01"
ATTRIBUTE = "@"  # begins a result that is left in an attribute of the module, and not returned
# The `constant` of an `Output` that is a list or a tuple of any length. Its two items are a tensor,
# and the sizes of the pieces that its first axis is cut into, or None for one index each.
PIECES = "pieces"


class Import(Record, frozen=True):
    module: str
    name: str
    alias: str
    file: str = ""  # of a module that is not installed

    def __str__(self) -> str:
        renamed = "" if self.alias == self.name else f" as {self.alias}"
        return f"from {self.module} import {self.name}{renamed}"


class OpaqueCode(Record, frozen=True):
    """Source that stands for a module, a helper function or an `autograd.Function`."""

    expression: str  # builds the module with empty tensors, or names the function
    definitions: tuple[tuple[str, str], ...]  # by name, what the expression needs
    imports: tuple[Import, ...]
    reason: str = ""


class OpaqueCall(Record, frozen=True):
    """One call of opaque code. The op has its `tensors`, `numbers`, `state` and `training`."""

    code: OpaqueCode
    module: str | None  # its path, or None for a function or a method
    arguments: str  # to be formatted, as in `{tensors[0]}, causal=True`
    results: tuple[str, ...]  # what follows the call to reach each output, such as `[0]`
    nones: tuple[str, ...]  # likewise, where it returns None
    state: tuple[str, ...]  # the name within the module of each tensor in `state`
    mixes_rows: bool = False
    decides: bool = False  # it branches on its rows' values, so microbatches may go different ways
    has_shortcuts: bool = False  # its flags only skip work that none of its own rows needs
    is_pure: bool = False  # a function that draws nothing, so that each stage may call it again
    bends_gradients: bool = False  # it has no rows, and its backward pass is not linear
