"""A CLIP-like model as a classifier: its classes' texts, once embedded, are a linear head."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from saliency_cli.errors import SaliencyError, UsageError

_TEXTS_AT_ONCE = 64


class ImageTower(nn.Module):
    """From pixels to their embedding. The layers keep the names that they have in the whole model."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.vision_model = whole.vision_model
        self.visual_projection = getattr(whole, "visual_projection", nn.Identity())

    def forward(self, pixels: Tensor) -> Tensor:
        return self.visual_projection(self.vision_model(pixels).pooler_output)


class Prompted(ImageTower):
    def __init__(self, whole: Any, texts: Tensor) -> None:
        super().__init__(whole)
        self.logit_bias = getattr(whole, "logit_bias", None)
        # Not among the weights, whose digest must not depend on how a CPU rounds.
        self.register_buffer("texts", functional.normalize(texts) * whole.logit_scale.exp(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        logits = functional.linear(functional.normalize(super().forward(pixels)), self.get_buffer("texts"))
        return logits if self.logit_bias is None else logits + self.logit_bias


def head_of(whole: Any) -> Literal["softmax", "sigmoid"]:
    """SigLIP scores each text on its own."""
    return "sigmoid" if hasattr(whole, "logit_bias") else "softmax"


def prompts_for(whole: Any, template: str, names: Sequence[str]) -> list[str]:
    if len(names) < (1 if head_of(whole) == "sigmoid" else 2):
        raise UsageError(
            "This model compares images with text. Give the things to tell apart, as in `--classes cat,dog`; "
            "or an image to compare with, as --reference."
        )
    return [template.replace("{}", name) for name in names]


def prompted(whole: Any, tokenizer: Any, prompts: Sequence[str], shape: tuple[int, ...]) -> Prompted:
    """It is checked against the whole model, since the families differ in their details."""

    def tokens(texts: Sequence[str]) -> Any:
        # SigLIP reads the last position, so it needs the padding that it was trained with.
        padding = "max_length" if head_of(whole) == "sigmoid" else "longest"
        longest = whole.config.text_config.max_position_embeddings
        return tokenizer(
            list(texts), padding=padding, truncation=True, max_length=longest, return_tensors="pt"
        )

    pixels = torch.randn(1, *shape)
    parts = [prompts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(prompts), _TEXTS_AT_ONCE)]
    theirs = [whole(**tokens(part), pixel_values=pixels) for part in parts]
    model = Prompted(whole, torch.cat([each.text_embeds for each in theirs])).eval()
    if not torch.allclose(model(pixels), torch.cat([each.logits_per_image for each in theirs], 1), atol=1e-2):
        raise SaliencyError(
            "This model does not score texts as CLIP and SigLIP do. Wrap it in a module that returns "
            "a row of scores for each image, and give that as `--model py:FILE.py:FACTORY`."
        )
    return model
