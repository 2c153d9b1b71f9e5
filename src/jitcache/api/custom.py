"""`custom_op`"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from jitcache.errors import ArgumentError, JitCacheError


def custom_op(name: str, *, mutates: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that launches kernels a torch custom op, so that torch.compile can trace its callers.

    Its parameters need type annotations. `mutates` names the tensors that it writes.
    """
    if not (isinstance(name, str) and re.fullmatch(r"\w+::\w+", name, re.ASCII)):
        raise ArgumentError(f'a custom op is named as in "mylib::scale", not {name!r}.')
    try:
        from jitcache.ops import torch_bridge
    except ModuleNotFoundError as error:
        raise JitCacheError(f"custom_op needs {error.name}: pip install torch") from None
    written = [mutates] if isinstance(mutates, str) else list(mutates)
    return lambda function: torch_bridge.from_function(name, function, written)
