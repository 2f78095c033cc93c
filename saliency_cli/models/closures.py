"""A `forward` that was replaced by a function, which holds on to the model that it was made for."""

import contextlib
import threading
from collections.abc import Container, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from saliency_cli.errors import UsageError

_DEEPEST = 4


def rebound(value: Any, copies: dict[int, Any], depth: int = _DEEPEST) -> Any:
    """The same function, with the copies in place of the modules that it reaches."""
    while hasattr(value, "_torchdynamo_orig_callable"):  # torch.compile's wrapper
        value = value._torchdynamo_orig_callable
    if isinstance(value, nn.Module | Tensor):
        return copies.get(id(value), value)
    if not depth:
        return value
    again = partial(rebound, copies=copies, depth=depth - 1)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        is_own = getattr(type(value.__self__), value.__name__, None) is value.__func__
        return MethodType(value.__func__ if is_own else again(value.__func__), again(value.__self__))
    if isinstance(value, partial):
        return partial(
            again(value.func), *map(again, value.args), **{k: again(v) for k, v in value.keywords.items()}
        )
    if not isinstance(value, FunctionType):
        return value
    scope = value.__globals__
    used = {name: again(scope[name]) for name in value.__code__.co_names if name in scope}
    cells = [again(cell.cell_contents) for cell in value.__closure__ or ()]
    defaults = tuple(map(again, value.__defaults__ or ()))
    before = [
        *map(scope.get, used),
        *(cell.cell_contents for cell in value.__closure__ or ()),
        *(value.__defaults__ or ()),
    ]
    if all(new is old for new, old in zip([*used.values(), *cells, *defaults], before, strict=True)):
        return value
    function = FunctionType(
        value.__code__, scope | used, value.__name__, defaults, tuple(map(CellType, cells))
    )
    function.__kwdefaults__ = value.__kwdefaults__
    return function


@contextlib.contextmanager
def never_running(originals: Container[nn.Module]) -> Iterator[None]:
    """Stops this thread before it runs one of the caller's own modules, by a way that no copy could cut."""
    thread = threading.get_ident()

    def guard(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread and module in originals:
            raise UsageError(
                "The model's forward was replaced by something that calls the original model, which must not "
                "be run here. Remove it (`del model.forward`), or wrap the model in a module instead."
            )

    with nn.modules.module.register_module_forward_pre_hook(guard):
        yield
