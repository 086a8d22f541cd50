"""Encoders from the transformers library, with random weights. Each takes tensors and returns one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class TextEncoder(Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask)[0]


def text(family: str, **settings: Any) -> Callable[[int], nn.Module]:
    def create(tokens: int) -> nn.Module:
        from transformers import AutoConfig, AutoModel

        model = AutoModel.from_config(AutoConfig.for_model(family, use_cache=False, **settings))
        model.pooler = None
        return TextEncoder(model)

    return create


def vision(**settings: Any) -> Callable[[int], nn.Module]:
    def create(side: int) -> nn.Module:
        from transformers import ViTConfig, ViTForImageClassification

        return Encoder(ViTForImageClassification(ViTConfig(image_size=side, num_labels=1000, **settings)))

    return create


_TINY = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}

# Each is made for a size of input. `subjects.TEXT_MODELS` lists those that take tokens.
ENCODERS = {
    "bert_base": text("bert"),
    "bert_tiny": text("bert", **_TINY),
    "distilbert": text("distilbert"),
    "roberta_base": text("roberta"),
    "vit_b16": vision(),
    "vit_tiny": vision(**_TINY),
}
