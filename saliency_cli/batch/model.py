"""From the settings to an engine, and the card that identifies its model in run.json."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from saliency_cli.batch.auto import wants_auto
from saliency_cli.batch.reference import reference_input
from saliency_cli.engine.devices import resolve_gpus, visible_gpus
from saliency_cli.engine.engine import Engine
from saliency_cli.engine.prepared import PreparedModel
from saliency_cli.engine.request import Request
from saliency_cli.errors import blaming_the_model, warn
from saliency_cli.imaging.geometry import Preprocessing, place
from saliency_cli.models import torchvision_detectors
from saliency_cli.models.choice import usable_layers
from saliency_cli.models.copies import private_copy
from saliency_cli.models.load import LoadedModel, load_model
from saliency_cli.models.names import Names
from saliency_cli.models.survey import Layer
from saliency_cli.settings import Settings
from saliency_cli.store.card import Auto, CardLayer, ModelCard
from saliency_cli.store.runfile import RunFile
from saliency_cli.tasks.base import Hints
from saliency_cli.tasks.kinds import TASKS

_USUAL_PHOTO = (640, 480)


def load(settings: Settings, recorded: RunFile | None = None) -> LoadedModel:
    loaded = _load_as_begun(settings, recorded)
    if settings.reference:
        return replace(loaded, reference=reference_input(settings, loaded.preprocessing))
    return loaded


def _load_as_begun(settings: Settings, recorded: RunFile | None) -> LoadedModel:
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
    kept_layers: Sequence[CardLayer] = (),
) -> Engine:
    """Refuses a request that does not suit the model, before any image is read."""
    how = loaded.preprocessing
    with blaming_the_model():
        model = private_copy(loaded.module, share_weights=True)
        engine = Engine(
            model,
            how.shape,
            settings.replace(head=loaded.head),
            (how.mean, how.std),
            on_passes,
            kept_layers=kept_layers,
            hints=Hints(loaded.task, loaded.names.likeliest, loaded.reference),
        )
        if wants_auto(settings, engine.model.task.name, loaded.prompts):
            request = replace(request, methods=())
        engine.check(request)
    return engine


def kept_layers(settings: Settings, loaded: LoadedModel, recorded: RunFile | None) -> list[CardLayer]:
    """`--layer auto` means what it meant when the folder was begun."""
    if recorded is None or settings.overwrite or recorded.card.weights.digest != loaded.weights.digest:
        return []
    is_auto = list(settings.layer) == recorded.settings.get("layer") == ["auto"]
    return (
        recorded.card.layers
        if is_auto and settings.model_output == recorded.settings.get("model_output")
        else []
    )


def objection_to(loaded: LoadedModel, engine: Engine) -> str | None:
    """Why the outputs seem to be no class scores, unless there is a name for each."""
    task = engine.model.task
    return None if _names(loaded, engine).names else task.objection


def _names(loaded: LoadedModel, engine: Engine) -> Names:
    task = engine.model.task
    return loaded.names.fitting(task.outputs, task.classes, may_lack_background=TASKS[task.name].is_dense)


def _stand_ins(settings: Settings, engine: Engine) -> list[str]:
    task = engine.model.task
    if settings.reference:
        return [f"likeness to {settings.reference.name}"]
    return [f"{TASKS[task.name].stand_in} {index}" for index in range(task.classes)]


def _preprocessing(loaded: LoadedModel, engine: Engine) -> Preprocessing:
    """A classifier's centre crop is no likely guess for a model that answers about every place."""
    keeps_all = loaded.crop_is_a_guess and TASKS[engine.model.task.name].is_dense
    return replace(loaded.preprocessing, fit="stretch") if keeps_all else loaded.preprocessing


def _notes(model: PreparedModel, loaded: LoadedModel, settings: Settings) -> list[str]:
    notes = list(model.calling.notes)
    if settings.threshold is not None and "false" not in TASKS[model.task.name].keywords:
        notes.append(f"--threshold has no effect for {TASKS[model.task.name].noun}.")
    if settings.prompt != Settings.model_fields["prompt"].default and not loaded.prompts:
        notes.append("--prompt has no effect, since this model takes no text.")
    if model.selection.are_branches:
        what = "the levels of a pyramid" if model.selection.are_levels else "parallel branches"
        notes.append(f"The layers are {what}, and their maps are added.")
    if model.task.output:
        notes.append(f"The output {model.task.output!r} is explained; --model-output chooses another.")
    is_own = loaded.import_paths or os.path.isabs(loaded.weights.source)  # a published model's head is known
    is_known = not is_own and model.task.outputs > 1
    return [*notes, *(() if is_known else model.task.notes), *filter(None, [model.task.objection])]


def card_of(name: str, settings: Settings, loaded: LoadedModel, engine: Engine) -> ModelCard:
    task, how = engine.model.task, _preprocessing(loaded, engine)
    names, note = _names(loaded, engine)
    return ModelCard(
        name=name,
        weights=loaded.weights,
        preprocessing=how,
        preprocessing_text=str(how),
        task=task.name,
        prompts=loaded.prompts,
        reference=None if loaded.reference is None else hashlib.sha256(loaded.reference.data).hexdigest(),
        head=task.head,
        outputs=task.outputs,
        layers=[
            _card_layer(layer, engine.model.selection.are_branches, _grid_sizes(loaded))
            for layer in engine.model.layers
        ],
        fingerprint=engine.model.survey.fingerprint,
        auto=Auto(**engine.model.choice._asdict()),
        notes=[*loaded.notes, *filter(None, [note]), *_notes(engine.model, loaded, settings)],
        output=task.output,
        coverage=engine.model.selection.share,
        libraries=loaded.libraries,
        classes=names or _stand_ins(settings, engine),
    )


def _grid_sizes(loaded: LoadedModel) -> tuple[Sequence[int], ...]:
    """A usual input's size and the dry runs', where grids follow the photo and those of a dry run mislead."""
    how = loaded.preprocessing
    if not how.longest or torchvision_detectors.has_one_size(loaded.module):
        return ()
    return torchvision_detectors.resized(loaded.module, place(_USUAL_PHOTO, how).scaled[::-1])[
        0
    ], how.input_size


def _card_layer(layer: Layer, is_branch: bool, sizes: tuple[Sequence[int], ...]) -> CardLayer:
    if not (layout := layer.layout):
        return CardLayer(name=layer.name, grid=None, channels=None)
    if sizes:
        layout = layout.at(*sizes)
    return CardLayer(
        name=layer.name,
        grid=list(layout.grid),
        channels=layout.channels,
        is_branch=is_branch,
        is_turned=bool(layout.order or layout.mirrored),
        locality=layer.locality,
    )


class Inspection(ModelCard):
    usable_layers: dict[str, str]  # those that --layer could name instead, with their layouts
    localities: dict[str, float | None]  # of those
    rejected_layers: dict[str, float]  # their shapes could be grids, but this locality says that they are not
    gpus: list[str]


def inspect_model(settings: Settings) -> Inspection:
    loaded = load(settings)
    methods = () if settings.layer == ("auto",) else ("gradcam",)  # a named layer must suit a CAM
    engine = engine_for(loaded, settings, Request(methods))
    usable = {
        layer.name: layer.layout.describe()
        for layer in usable_layers(engine.model.survey)
        if layer.layout and not layer.earlier_call
    }
    layers = engine.model.survey.layers
    rejected = {name: it.locality for name, it in layers.items() if not it.layout and it.locality is not None}
    return Inspection(
        **dict(card_of(settings.model, settings, loaded, engine)),
        usable_layers=usable,
        localities={name: layers[name].locality for name in usable},
        rejected_layers=rejected,
        gpus=visible_gpus(),
    )
