"""The model's card: what the settings resolved to. Resuming compares cards, and not flags."""

from typing import Any

from pydantic import Field

from saliency_cli.imaging.geometry import Preprocessing
from saliency_cli.store.stored import Stored


class Weights(Stored):
    source: str  # as --weights takes it
    fallback: bool
    digest: str  # of the tensors
    file_sha256: str | None


class CardLayer(Stored):
    name: str
    grid: list[int] | None
    channels: int | None
    is_branch: bool = False  # one of several in parallel, whose maps are added
    is_turned: bool = False  # mirrored or transposed in the model, and put upright in the maps
    locality: float | None = Field(default=None, repr=False)


class Auto(Stored):
    """What `-m auto` stands for."""

    method: str
    views: int


class ModelCard(Stored):
    name: str
    weights: Weights
    preprocessing: Preprocessing
    preprocessing_text: str
    head: str
    outputs: int
    layers: list[CardLayer]
    fingerprint: list[float]
    notes: list[str]
    libraries: dict[str, str]
    classes: list[str]
    task: str = Field(default="classify", repr=False)
    prompts: list[str] | None = Field(default=None, repr=False)  # the texts that stand for the classes
    reference: str | None = Field(
        default=None, repr=False
    )  # the digest of the input that an embedding is compared with
    output: str | None = None  # which of several is explained
    coverage: float | None = Field(default=None, repr=False)  # the share of it that flows through the layers
    auto: Auto | None = Field(default=None, repr=False)  # the repr identifies an interrupted `stats`

    @property
    def has_branches(self) -> bool:
        return any(layer.is_branch for layer in self.layers)

    def label(self, index: int) -> str:
        """Some detectors do not say how many classes they have."""
        return self.classes[index] if 0 <= index < len(self.classes) else f"class {index}"

    def __getitem__(self, key: str) -> Any:
        """For callers' progress listeners, which may read the card as run.json has it."""
        return self.model_dump()[key]
