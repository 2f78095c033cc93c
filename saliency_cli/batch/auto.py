"""`-m auto` in a run. The card holds the choice, so none of this needs torch."""

from typing import Any

from saliency_cli.catalog import AUTO, METHODS, Choice, Need
from saliency_cli.engine.request import Request
from saliency_cli.errors import counted, warn
from saliency_cli.settings import Settings
from saliency_cli.store.card import ModelCard
from saliency_cli.store.runfile import RunFile


def wants_auto(settings: Settings, task: str, prompts: list[str] | None) -> bool:
    """Without -m. A model that is taken for a classifier of either kind gets Grad-CAM, as it always has."""
    is_classifier = task == "classify" or (task == "multilabel" and settings.task == "auto")
    return "method" not in settings.model_fields_set and (bool(prompts) or not is_classifier)


def resolved(
    settings: Settings, card: ModelCard, recorded: RunFile | None
) -> tuple[Settings, dict[str, Any] | None]:
    """The settings with a real method in place of `auto`, and what was chosen, for the summary."""
    if card.auto is None:
        return settings, None
    if wants_auto(settings, card.task, card.prompts):
        settings = settings.replace(method=AUTO)
    best = Choice(card.auto.method, card.auto.views)
    if AUTO not in settings.method:
        is_transformer = Need.BALANCED_GRADIENTS in METHODS[best.method].needs
        if is_transformer and "gradcam" in settings.method and best.method not in settings.method:
            warn(f"Grad-CAM often misses the object on a transformer. Try `--method auto` ({best.method}).")
        return settings, None
    if "views" in settings.model_fields_set:
        settings = settings.choosing(Choice(best.method))
    elif recorded and best.method in recorded.options and not settings.overwrite:
        settings = _as_begun(settings, best, recorded)
    else:
        settings = settings.choosing(best)
    return settings, Choice(best.method, _views(settings, best.method))._asdict()


def _as_begun(settings: Settings, best: Choice, recorded: RunFile) -> Settings:
    """A folder holds one map per method, so new images get the views that its others have."""
    own = recorded.options[best.method].get("views") or 1
    settings = settings.replace(views=recorded.settings.get("views", 1)).choosing(best._replace(views=own))
    if (views := _views(settings, best.method)) < best.views:
        warn(
            f"Keeping to this folder's {best.method}, with {counted(views, 'view')}. "
            f"For the better map from {best.views}, choose another -o or add --overwrite."
        )
    return settings


def _views(settings: Settings, method: str) -> int:
    return Request(options=settings.option, views=settings.views).views_of(method)
