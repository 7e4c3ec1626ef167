"""Lines that build a module's tensors and children."""

from autopart.ir.interface import StateTensor
from autopart.pysource.names import is_identifier, quoted

UNLOADED = "_unloaded"  # a stage's set of the tensors that it has no values for
WEIGHTS_CHECK = "require_weights(self)"


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for text in lines for line in text.split("\n")]


def child_line(key: str, built: str, owner: str = "self") -> str:
    if is_identifier(key):
        return f"{owner}.{key} = {built}"
    return f"{owner}.add_module({quoted(key)}, {built})"


def init_line(takes_index: bool) -> str:
    formals = "self, index: int" if takes_index else "self"
    return f"def __init__({formals}) -> None:"


def tensor_line(key: str, tensor: StateTensor, owner: str = "self") -> str:
    dtype = "" if tensor.dtype == "float32" else f", dtype=torch.{tensor.dtype}"
    empty = f"torch.empty({', '.join(map(str, tensor.shape)) or '()'}{dtype})"
    if tensor.kind != "parameter":
        unsaved = "" if tensor.in_checkpoint else ", persistent=False"
        return f"{owner}.register_buffer({quoted(key)}, {empty}{unsaved})"
    frozen = "" if tensor.trainable else ", requires_grad=False"
    parameter = f"nn.Parameter({empty}{frozen})"
    if is_identifier(key):
        return f"{owner}.{key} = {parameter}"
    return f"{owner}.register_parameter({quoted(key)}, {parameter})"
