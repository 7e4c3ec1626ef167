"""Reading a `@torch.autocast("cuda")` from source, since without a GPU it forgets that it is on."""

import ast
import inspect
import textwrap
from typing import Any

from autopart.errors import CaptureError


def is_enabled_in_source(function: Any) -> bool:
    """Return the `enabled` of a function's autocast decorator, or refuse if it is no literal."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        (call,) = (d for d in definition.decorator_list if "autocast" in ast.unparse(d))
        # `torch.cuda.amp.autocast` takes `enabled` first, and `torch.autocast` third.
        position = 0 if "cuda" in ast.unparse(call.func) else 2
        given = call.args[position : position + 1]
        given += [keyword.value for keyword in call.keywords if keyword.arg in ("enabled", None)]
        given += [argument for argument in call.args if isinstance(argument, ast.Starred)]
        return all(map(ast.literal_eval, given))
    except (OSError, TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise CaptureError(
            'It enters a torch.autocast("cuda") that was made before the call. On a host without '
            "a GPU, torch forgets whether that is enabled. Make it in the `with` statement."
        ) from error
