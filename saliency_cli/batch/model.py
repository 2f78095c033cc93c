"""Opening the model, and its card: the plain data that identifies it in run.json."""

import dataclasses
import logging
from dataclasses import dataclass

from saliency_cli.batch.progress import Progress
from saliency_cli.engine.stage import ExplainStage, resolve_gpus, visible_gpus
from saliency_cli.models.layers import usable_layers
from saliency_cli.models.load import LoadedModel, load_model
from saliency_cli.settings import Settings
from saliency_cli.store.runfile import Card, RunFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    loaded: LoadedModel
    stage: ExplainStage
    card: Card


def open_model(settings: Settings, progress: Progress, recorded: RunFile | None = None) -> Model:
    """Load the model and check that it suits the settings. On a cluster, this copy is only inspected."""
    here = settings.model_copy(update={"gpus": "none"}) if settings.ray else settings
    resolve_gpus(here.gpus)  # before a download that could take minutes
    progress.loading(settings.model)
    kept = _weights_to_keep(settings, recorded)
    loaded = load_model(settings, kept["source"] if kept else None)
    if kept and kept["fallback"]:
        log.warning("Keeping to this folder's weights, %s. They are not torchvision's own.", kept["source"])
    stage = ExplainStage(loaded, here, progress.evaluated)
    return Model(loaded, stage, _card(settings, loaded, stage))


def inspect_model(settings: Settings) -> Card:
    """The card, with the layers that could be chosen instead and the visible GPUs."""
    methods = () if settings.layer == ("auto",) else ("gradcam",)  # a named layer must suit a CAM
    model = open_model(settings.model_copy(update={"method": methods, "metric": (), "ray": None}), Progress())
    usable = {
        layer.name: layer.layout.describe() for layer in usable_layers(model.stage.survey) if layer.layout
    }
    return model.card | {"usable_layers": usable, "gpus": visible_gpus()}


def _weights_to_keep(settings: Settings, recorded: RunFile | None) -> dict | None:
    """`auto` means what it meant when the folder was begun, whatever can be downloaded today."""
    if recorded is None or settings.overwrite or settings.weights != "auto":
        return None
    same = all(recorded.settings.get(name) == getattr(settings, name) for name in ("model", "weights"))
    return recorded.card["weights"] if same else None


def _card(settings: Settings, loaded: LoadedModel, stage: ExplainStage) -> Card:
    head, names = stage.head, list(loaded.class_names)
    return {
        "name": settings.model,
        "weights": loaded.weights,
        "preprocessing": dataclasses.asdict(loaded.preprocessing),
        "preprocessing_text": str(loaded.preprocessing),
        "head": head.kind,
        "outputs": head.outputs,
        "layers": [
            {
                "name": layer.name,
                "grid": layer.layout and list(layer.layout.grid),
                "channels": layer.layout and layer.layout.channels,
            }
            for layer in stage.layers
        ],
        "fingerprint": stage.survey.fingerprint,
        "notes": loaded.notes,
        "libraries": loaded.libraries,
        "classes": names if len(names) == head.classes else [f"class {i}" for i in range(head.classes)],
    }
