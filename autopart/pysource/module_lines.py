"""Lines that build a module's tensors and children."""

from autopart.ir.interface import StateTensor
from autopart.pysource.names import is_identifier, quoted


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for text in lines for line in text.split("\n")]


def child_line(key: str, built: str, owner: str = "self") -> str:
    if is_identifier(key):
        return f"{owner}.{key} = {built}"
    return f"{owner}.add_module({quoted(key)}, {built})"


def tensor_line(key: str, tensor: StateTensor, owner: str = "self") -> str:
    dtype = f", dtype=torch.{tensor.dtype}" * (tensor.dtype != "float32")
    empty = f"torch.empty({', '.join(map(str, tensor.shape)) or '()'}{dtype})"
    if tensor.kind != "parameter":
        unsaved = ", persistent=False" * (not tensor.in_checkpoint)
        return f"{owner}.register_buffer({quoted(key)}, {empty}{unsaved})"
    parameter = f"nn.Parameter({empty}{', requires_grad=False' * (not tensor.trainable)})"
    if is_identifier(key):
        return f"{owner}.{key} = {parameter}"
    return f"{owner}.register_parameter({quoted(key)}, {parameter})"
