"""The only hooks that are on a model while it runs.

A hook knows its layer's name and nothing else. What to do there is looked up in a context variable that
the calling replica sets, so no result is ever stored on a module, a hook or anything that replicas share.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from saliency_cli.errors import SaliencyError
from saliency_cli.models.survey import Layer, layer_tensor, with_tensor

Edit = Callable[[Tensor], Tensor]

_visitor: ContextVar[Callable[[str, Tensor], Tensor] | None] = ContextVar("visitor", default=None)


@dataclass(frozen=True)
class _Tap:
    name: str

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        visit = _visitor.get()
        if visit is None or (tensor := layer_tensor(output)) is None:
            return None
        return with_tensor(output, visit(self.name, tensor))


def install(model: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        model.get_submodule(name).register_forward_hook(_Tap(name))


@contextmanager
def editing(layers: Iterable[Layer], edits: Mapping[str, Edit]) -> Iterator[None]:
    """For one forward pass on this thread, replace each named layer's output, at its last call."""
    remaining = Counter({layer.name: layer.calls for layer in layers if layer.name in edits})

    def visit(name: str, output: Tensor) -> Tensor:
        if name not in edits:
            return output
        remaining[name] -= 1
        return output if remaining[name] else edits[name](output)

    token = _visitor.set(visit if edits else None)
    try:
        yield
    finally:
        _visitor.reset(token)
    if erratic := [name for name, calls in remaining.items() if calls]:
        raise SaliencyError(
            f"How often the layer {erratic[0]!r} runs depends on the input. Choose another with --layer."
        )
