"""Taking the chance out of random ops, so that training mode can be compared."""

from typing import Any

import torch

from autopart.compat import internals

_CONSTANT_DRAWS = {
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "uniform_", "exponential_"), 0.99),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), 0.1),
    **dict.fromkeys(("randint", "randint_like", "random_", "multinomial"), 0),
    **dict.fromkeys(("poisson", "binomial", "geometric_", "cauchy_", "log_normal_"), 1),
    "_standard_gamma": 0.9,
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
        formals = internals.formals(func)
        names = [formal.name for formal in formals]
        if "dropout_p" in names:
            return _fused_attention(func, dict(zip(names, args, strict=False)) | kwargs)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        given = {f.name: f.default for f in formals} | dict(zip(names, args, strict=False)) | kwargs
        if name.startswith("rrelu_with_noise"):
            slope = (given["lower"] + given["upper"]) / 2
            return func(**given | {"lower": slope, "upper": slope})
        return _fixed(name, func(*args, **kwargs), given)


def _fixed(name: str, drawn: Any, given: dict[str, Any]) -> Any:
    """Overwrite a draw with one that could have come, so that a wrong mean or bound shows."""
    if name == "randperm":
        return drawn.sort().values
    if name == "_sample_dirichlet":
        return given["self"] / given["self"].sum(-1, keepdim=True)
    if name not in _CONSTANT_DRAWS:
        return drawn
    drawn.fill_(_CONSTANT_DRAWS[name])
    if name in ("normal", "normal_"):
        return drawn.mul_(given["std"]).add_(given["mean"])
    if name == "uniform_":
        return drawn.mul_(given["to"] - given["from"]).add_(given["from"])
    if name == "poisson":
        return drawn.add_(given["self"].floor())
    least = given.get("low", given.get("from"))  # of whole numbers
    return drawn.fill_(least) if least else drawn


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
