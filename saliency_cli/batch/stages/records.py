"""One image's results as manifest records, with the flags that say when a map should not be trusted."""

import math
from typing import Any

import numpy as np

from saliency_cli.batch.items import Item, Pending, RunSetup
from saliency_cli.batch.stages.load import LoadedImage, Stamp
from saliency_cli.catalog import CONTROLS, METHODS
from saliency_cli.engine.request import Explanation, ImageResult
from saliency_cli.errors import ImageError
from saliency_cli.imaging.render import is_blank, sketch
from saliency_cli.store.record import Error, Failure, NamedClass, Result, Sketch
from saliency_cli.tasks.base import Answer

_SAME_MAP_CORRELATION = 0.95
_CONVERGED_ERROR = 0.05


def _identity(item: Item, stamp: Stamp, pending: Pending) -> dict[str, Any]:
    return {
        "image": item.key,
        "source": item.source,
        "method": pending.method,
        "revision": METHODS[pending.method].revision,
        "target": pending.target_name,
        **stamp._asdict(),
    }


def failure_record(item: Item, stamp: Stamp, pending: Pending, error: ImageError) -> Failure:
    return Failure(**_identity(item, stamp, pending), error=Error(code=error.code, message=error.message))


def result_record(
    image: LoadedImage, result: ImageResult, pending: Pending, setup: RunSetup, files: dict[str, str]
) -> Result:
    def named(answer: Answer) -> NamedClass:
        index = answer.class_index
        return NamedClass(class_index=index, label=setup.card.classes[index], probability=_rounded(answer))

    explanation, prediction = result.explanations[setup.targets[pending.target_name]], result.prediction
    subject, found, kind = explanation.subject, explanation.maps[pending.method], METHODS[pending.method].kind
    metrics = {name: round(value, 6) for name, value in found.metrics.items() if math.isfinite(value)}
    flags = {
        "blank": is_blank(found.raw, kind),
        "no_contrast": subject.is_empty,
        "unconverged": metrics.get("completeness_error", 0) > _CONVERGED_ERROR,
    }
    alike = {
        name: _same_for_another_class(pending.method, explanation, result.explanations[target])
        for name, target in setup.targets_for(image.item.truth).items()
        if name != pending.target_name
    }
    record = Result(
        **_identity(image.item, image.stamp, pending),
        **named(subject.answer).model_dump(),
        against=subject.against.class_index if subject.against else None,
        prediction=named(prediction.top[0]),
        truth=named(prediction.truth) if prediction.truth else None,
        top=[(answer.class_index, _rounded(answer)) for answer in prediction.top],
        image_size=list(image.placement.photo),
        box=[round(edge, 3) for edge in image.placement.box],
        boxes=image.item.boxes,
        group=image.item.group,
        files=files,
        flags=[*image.flags, *(flag for flag, raised in flags.items() if raised)],
        measured=list(image.item.request.metrics),
        metrics=metrics,
        curves={
            name: np.round(curve, 6).tolist()
            for name, curve in found.curves.items()
            if np.isfinite(curve).all()
        },
        sketch=Sketch(**sketch(found.raw, kind)),
        alike={},
    )
    return record.compared(alike) if alike else record


def _rounded(answer: Answer) -> float:
    return float(f"{answer.probability:.7g}")


def _same_for_another_class(method: str, own: Explanation, other: Explanation) -> bool:
    if method in CONTROLS or own.subject.against or other.subject.against:
        return False
    return (
        other.subject.answer.class_index != own.subject.answer.class_index
        and _correlation(own.maps[method].raw, other.maps[method].raw) > _SAME_MAP_CORRELATION
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    a, b = (values - values.mean(dtype=np.float64) for values in (first, second))
    spread = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / spread) if spread > 0 else 0.0
