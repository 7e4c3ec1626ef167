"""Taking the chance out of random ops, so that training mode can be compared."""

from typing import Any

import torch

from autopart.compat import internals

_CONSTANT_DRAWS = {
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "uniform_", "exponential_"), 0.99),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), 0.1),
    **dict.fromkeys(("randint", "randint_like", "random_", "multinomial"), 0),
}


class FixedDraws(internals.TorchDispatchMode):
    """Makes random ops give constants. Dropout drops nothing but scales, so a wrong rate shows."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled stages run as they are, so that `verify` checks what will train."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if name == "native_dropout" and args[2] is not False:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        names = [formal.name for formal in internals.formals(func)]
        if "dropout_p" in names:
            return _fused_attention(func, dict(zip(names, args, strict=False)) | kwargs)
        result = func(*args, **kwargs)
        if name == "randperm":
            return result.sort().values
        return result.fill_(_CONSTANT_DRAWS[name]) if name in _CONSTANT_DRAWS else result


def _fused_attention(kernel: Any, arguments: dict[str, Any]) -> Any:
    """A fused kernel draws inside itself. So it runs without dropout, and is scaled outside."""
    if not (rate := arguments.get("dropout_p")):
        return kernel(**arguments)
    surviving, arguments = 1 - rate, arguments | {"dropout_p": 0.0}
    if "backward" not in kernel.overloadpacket.__name__:
        output, *others = kernel(**arguments)
        return output.div_(surviving), *others
    gradient = next(name for name in arguments if name.startswith("grad_out"))
    unscaled = {gradient: arguments[gradient] / surviving, "out": arguments["out"] * surviving}
    return kernel(**arguments | unscaled)
