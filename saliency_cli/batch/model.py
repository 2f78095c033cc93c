"""From the settings to an engine, and the card that identifies its model in run.json."""

from collections.abc import Callable

from saliency_cli.engine.devices import resolve_gpus, visible_gpus
from saliency_cli.engine.engine import Engine
from saliency_cli.engine.request import Request
from saliency_cli.errors import blaming_the_model, warn
from saliency_cli.models.copies import private_copy
from saliency_cli.models.layers import usable_layers
from saliency_cli.models.load import LoadedModel, load_model
from saliency_cli.settings import Settings
from saliency_cli.store.card import Auto, CardLayer, ModelCard
from saliency_cli.store.runfile import RunFile


def load(settings: Settings, recorded: RunFile | None = None) -> LoadedModel:
    """`--weights auto` means what it meant when the folder was begun, whatever can be downloaded today."""
    resolve_gpus(settings.gpus)  # before a download that could take minutes
    same = recorded and (recorded.settings.get("model"), recorded.settings.get("weights")) == (
        settings.model,
        "auto",
    )
    if not (recorded and same) or settings.overwrite or settings.weights != "auto":
        return load_model(settings)
    kept = recorded.card.weights
    loaded = load_model(settings, kept.source)
    if kept.fallback:
        warn(f"Keeping to this folder's weights, {kept.source}. They are not torchvision's own.")
    return loaded


def engine_for(
    loaded: LoadedModel,
    settings: Settings,
    request: Request,
    on_passes: Callable[[int], None] = lambda _: None,
) -> Engine:
    """Refuses a request that does not suit the model, before any image is read."""
    how = loaded.preprocessing
    with blaming_the_model():
        model = private_copy(loaded.module, share_weights=True)
        engine = Engine(model, how.shape, settings.replace(head=loaded.head), (how.mean, how.std), on_passes)
        engine.check(request)
    return engine


def card_of(name: str, loaded: LoadedModel, engine: Engine) -> ModelCard:
    task, names = engine.task, loaded.class_names
    return ModelCard(
        name=name,
        weights=loaded.weights,
        preprocessing=loaded.preprocessing,
        preprocessing_text=str(loaded.preprocessing),
        head=task.head,
        outputs=task.outputs,
        layers=[
            CardLayer(name=layer.name, grid=list(layer.layout.grid), channels=layer.layout.channels)
            if layer.layout
            else CardLayer(name=layer.name, grid=None, channels=None)
            for layer in engine.layers
        ],
        fingerprint=engine.survey.fingerprint,
        auto=Auto(**engine.choice._asdict()),
        notes=loaded.notes,
        libraries=loaded.libraries,
        classes=names if len(names) == task.classes else [f"class {index}" for index in range(task.classes)],
    )


class Inspection(ModelCard):
    usable_layers: dict[str, str]  # those that --layer could name instead, with their layouts
    gpus: list[str]


def inspect_model(settings: Settings) -> Inspection:
    loaded = load(settings)
    methods = () if settings.layer == ("auto",) else ("gradcam",)  # a named layer must suit a CAM
    engine = engine_for(loaded, settings, Request(methods))
    usable = {layer.name: layer.layout.describe() for layer in usable_layers(engine.survey) if layer.layout}
    return Inspection(
        **dict(card_of(settings.model, loaded, engine)), usable_layers=usable, gpus=visible_gpus()
    )
