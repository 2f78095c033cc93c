"""A model made by the user's own code: py:FILE.py:FACTORY or py:MODULE:FACTORY."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from saliency_cli.errors import SaliencyError, UsageError, first_few, nearest, warn
from saliency_cli.models.copies import private_copy
from saliency_cli.models.fitting import first_convolution
from saliency_cli.models.preprocessing import IMAGENET, from_timm_config, greyed
from saliency_cli.models.sources import BuildOptions, SourceModel


def build(name: str, request: BuildOptions) -> SourceModel:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(f"Expected py:FILE.py:FACTORY or py:MODULE:FACTORY, not 'py:{name}'.")
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"There is no file {source}. Check the path after py:.")
    folder = str(path.parent if path else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)  # as when Python runs the file, so that it finds its neighbours
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to --json
            code = _run_file(path) if path else importlib.import_module(source)
            if not hasattr(code, attribute):
                raise UsageError(f"{source} has no {attribute!r}.{nearest(attribute, vars(code))}")
            factory = getattr(code, attribute)
            before = torch.get_rng_state()
            module = _call(factory, attribute)
            if request.published and not torch.equal(before, torch.get_rng_state()):
                _warn_if_random(module, _call(factory, attribute), attribute)
    except SystemExit as error:
        raise SaliencyError(
            f"{source} exits when it is imported. Put its script part under: if __name__ == '__main__':"
        ) from error
    config = getattr(module, "pretrained_cfg", None)
    how = from_timm_config(config) if isinstance(config, dict) else IMAGENET
    if first_convolution(module) is None and len(request.settings.mean) == 1:
        how = greyed(how)  # nothing else tells how many channels it takes
    return SourceModel(module, how, preprocessing_is_a_guess=True, import_paths=[folder])


def _run_file(path: Path) -> ModuleType:
    """Under its own name, by which other processes can import it too, unless that name is taken."""
    taken = sys.modules.get(path.stem)
    is_free = taken is None or getattr(taken, "__file__", None) == str(path)
    name = path.stem if is_free and "." not in path.stem else f"{path.stem.replace('.', '_')}_factory"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader  # true of every name that ends in .py
    code = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(code)
    finally:
        if name != path.stem:
            del sys.modules[name]
    return code


def _call(factory: nn.Module | Callable[[], object], name: str) -> nn.Module:
    made = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(made, nn.Module):
        raise UsageError(f"{name}() returned {type(made).__name__}. It must return a torch.nn.Module.")
    return private_copy(made)


def _warn_if_random(model: nn.Module, again: nn.Module, name: str) -> None:
    pairs = zip(model.named_parameters(), again.parameters(), strict=False)
    if drawn := [key for (key, one), other in pairs if not torch.equal(one, other)]:
        warn(
            f"{name}() leaves weights random ({first_few(drawn, 2)}), so its maps say nothing of a trained "
            "model. Give --weights a checkpoint file, or load one in the factory."
        )
