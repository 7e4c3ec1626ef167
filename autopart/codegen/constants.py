"""Tensors that no checkpoint holds -> source that gives exactly their values, where it is short."""

import math
import textwrap
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from autopart.pysource.module_lines import indented
from autopart.pysource.names import quoted, tuple_of

FUNCTION = "set_constants"
_MOST_NUMBERS = 256  # that are listed for one tensor
_MOST_IN_A_FILE = 1024
_WIDTH = 76
_MOST_LETTERS_INLINE = 36


def written_out(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the source of each tensor that follows a pattern or is small."""
    found: dict[str, str] = {}
    room = _MOST_IN_A_FILE
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
            continue
        source = next((text for text, made in _patterns(tensor) if _same(made, tensor)), "")
        if not source and tensor.numel() <= _MOST_NUMBERS:
            source = _listed(tensor)
            room -= 0 if source in found.values() else tensor.numel()
            source = source if room >= 0 or source in found.values() else ""
        if source:
            found[name] = source
    return found


def definition(sources: Mapping[str, str]) -> str:
    """Return the function that gives a stage these tensors. Equal ones are written once."""
    names: dict[str, list[str]] = {}
    for name, source in sources.items():
        names.setdefault(source, []).append(quoted(name))
    body = ['"""Fill the buffers that no checkpoint holds."""']
    for source, keys in names.items():
        # Unless it is skipped, the formatter gives each number a line.
        body.append(f"values = {source}  # fmt: skip" if "\n" in source else f"values = {source}")
        if len(keys) == 1:
            body.append(f"set_buffer(stage, {keys[0]}, values)")
        else:
            body += [f"for name in {tuple_of(keys)}:", "    set_buffer(stage, name, values)"]
    return "\n".join([f"def {FUNCTION}(stage: Any, *_: Any) -> None:", *indented(body)])


def _patterns(tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the source and the value of each usual kind of table: filled, counting, triangular."""
    shape, dtype = tuple_of(map(str, tensor.shape)), tensor.dtype
    flat = tensor.flatten()
    first = flat[0] if len(flat) else tensor.new_zeros(())
    yield f"torch.full({shape}, {_number(first)}, dtype={dtype})", first.expand(tensor.shape)
    if dtype == torch.int64 and tensor.dim():
        counting = f"torch.arange({tensor.shape[-1]})"
        counting += f".expand{shape}" if tensor.dim() > 1 else ""
        yield counting, torch.arange(tensor.shape[-1]).expand(tensor.shape)
    if tensor.dim() < 2:
        return
    ones = torch.ones(tensor.shape, dtype=torch.bool)
    yield f"torch.ones({shape}, dtype={dtype}).tril()", ones.tril().to(dtype)
    corner = tensor[(0,) * (tensor.dim() - 1)][-1]
    filled = f"torch.full({shape}, {_number(corner)}, dtype={dtype})"
    yield f"{filled}.triu(1)", torch.where(ones.triu(1), corner, tensor.new_zeros(()))


def _listed(tensor: Tensor) -> str:
    numbers = ", ".join(map(_number, tensor.flatten()))
    lines = textwrap.wrap(f"{numbers},", _WIDTH, break_on_hyphens=False)
    source = "\n".join(["torch.tensor([", *indented(lines), f"], dtype={tensor.dtype})"])
    if len(numbers) <= _MOST_LETTERS_INLINE:
        source = f"torch.tensor([{numbers}], dtype={tensor.dtype})"
    return source if tensor.dim() == 1 else f"{source}.reshape{tuple_of(map(str, tensor.shape))}"


def _number(element: Tensor) -> str:
    """Return the shortest literal that gives an element's bits again in its own dtype."""
    number = element.item()
    if not isinstance(number, float):
        return repr(number)
    if not math.isfinite(number):
        return f'float("{number}")'
    largest = torch.finfo(element.dtype).max  # `torch.full` refuses what would only round to it
    shorter = (float(f"{number:.{digits}g}") for digits in range(1, 17))
    exact = (
        each
        for each in shorter
        if abs(each) <= largest and _same(torch.tensor(each, dtype=element.dtype), element)
    )
    return repr(next(exact, number))


def _same(first: Tensor, second: Tensor) -> bool:
    """Compare the bits, which tell -0.0 from 0.0."""
    dense = (each.clone(memory_format=torch.contiguous_format) for each in (first, second))
    return torch.equal(*(each.flatten().view(torch.uint8) for each in dense))
