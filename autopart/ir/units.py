"""Quantities as people type and read them."""

import math
import re

from autopart.errors import AutopartError

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-zµμ/ ]*?)\s*", re.IGNORECASE)
_PREFIXES = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for binary in ("", "i")
}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_MAGNITUDES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_LARGEST = 1e18
_MOST_MEMORY = 2**50


def parse_bytes(text: str | float) -> int:
    """Read `11GiB`, `11 gb` or a number of bytes."""
    number, unit = _split(text)
    prefix = unit.lower().removesuffix("b")
    if prefix not in _PREFIXES or not 1024 <= number * _PREFIXES[prefix] <= _MOST_MEMORY:
        raise AutopartError(
            f"{text!r} is not a memory size. Write one of 1KiB to 1024TiB, like 11GiB or 512MB."
        )
    return int(number * _PREFIXES[prefix])


def parse_bandwidth(text: str | float) -> float:
    """Read `12GB/s`, `10Gbit/s`, `10Gbps` or a number of bytes per second."""
    number, unit = _split(text)
    match = re.fullmatch(r"(?:([kmgt]i?)?(b/s|bps|bits?/s|bits?|b))?", unit, re.IGNORECASE)
    if match is None:
        number = 0
    elif match[2]:
        prefix, rate = (match[1] or "").lower(), match[2]
        if rate in ("b/s", "b") and prefix:
            raise AutopartError(
                f"{text!r} could mean bits or bytes. Write {prefix.upper()}B/s for bytes, "
                f"or {prefix.upper()}bit/s for bits."
            )
        in_bits = "bit" in rate.lower() or rate == "bps"
        number *= _PREFIXES[prefix] / (8 if in_bits else 1)
    if not 1000 <= number < _LARGEST:
        raise AutopartError(f"{text!r} is not a bandwidth. Write it like 12GB/s or 10Gbit/s.")
    return number


def parse_seconds(text: str | float) -> float:
    """Read `50us`, `2 ms` or a number of seconds."""
    number, unit = _split(text)
    scale = _SECONDS.get(unit.lower() or "s")
    # A bare 50 is more likely microseconds than seconds.
    if scale is None or not 0 <= number < (_LARGEST if unit else 1):
        raise AutopartError(f"{text!r} is not a time. Write it like 50us, 2ms or 30s.")
    return number * scale


def parse_count(text: str | float) -> int:
    """Read `1B`, `300M`, `1.5T`, `2e9` or `1,000,000`."""
    number, unit = _split(re.sub(r"[,_](?=\d{3}(?!\d))", "", str(text)))
    count = number * _MAGNITUDES.get(unit.lower(), 0)
    if not 1 <= count <= _LARGEST:
        raise AutopartError(f"{text!r} is not a count. Write it like 500M, 1B or 1.5T.")
    return round(count)


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def exact_bytes(count: int) -> str:
    """Return a size that `parse_bytes` reads back as it was."""
    units = (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6), ("KiB", 2**10), ("B", 1))
    return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def format_rate(rate: float) -> str:
    """Return a number with at least three digits that count."""
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}"


def format_hours(hours: float) -> str:
    if hours < 1 / 60:
        return format_seconds(3600 * hours)
    if hours < 1:
        return f"{60 * hours:.0f} min"
    return f"{hours:,.1f} hours" + (f" ({hours / 24:,.1f} days)" if hours >= 48 else "")


def format_bandwidth(rate: float) -> str:
    return f"{rate / 1e9:.3g}GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g}MB/s"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in `1 stage` or `4 microbatches`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}es" if noun.endswith("ch") else f"{number} {noun}s"


def format_count(count: int) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)


def _split(text: str | float) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(str(text))
    return (float(match[1]), match[2].replace(" ", "")) if match else (-1.0, "")


def element_bytes(dtype: str) -> int:
    """Return the size of a floating-point dtype, from its name."""
    return {"float64": 8, "float16": 2, "bfloat16": 2}.get(dtype, 4)


def rounded_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
