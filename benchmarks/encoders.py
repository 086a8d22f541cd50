"""Encoders from the transformers library, with random weights. Each takes tensors and returns one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel, ViTConfig, ViTForImageClassification
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# The library makes no mask for a kind that it does not know. For its own, when traced, it makes one that
# hides nothing, and that keeps PyTorch from its fastest kernel.
AttentionInterface.register("unmasked", sdpa_attention_forward)


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class TextEncoder(Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask)[0]


def text(family: str, attention: str = "sdpa", **settings: Any) -> Callable[[int], nn.Module]:
    def create(tokens: int) -> nn.Module:
        config = AutoConfig.for_model(family, use_cache=False, **settings)
        model = AutoModel.from_config(config, attn_implementation=attention)
        model.pooler = None
        return TextEncoder(model)

    return create


def vision(**settings: Any) -> Callable[[int], nn.Module]:
    def create(side: int) -> nn.Module:
        config = ViTConfig(image_size=side, num_labels=1000, attn_implementation="unmasked", **settings)
        return Encoder(ViTForImageClassification(config))

    return create


def load_pretrained(encoder: Encoder, repository: str) -> None:
    """Put a published model's weights in the place of the random ones."""
    weights = type(encoder.model).from_pretrained(repository).state_dict()
    encoder.model.load_state_dict({name: weights[name] for name in encoder.model.state_dict()})


REPOSITORIES = {"bert_base": "google-bert/bert-base-uncased", "vit_b16": "google/vit-base-patch16-224"}
_TINY = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}

# Each is made for a size of input. `subjects.TEXT_MODELS` lists those that take tokens.
ENCODERS = {
    "bert_base": text("bert", "unmasked"),
    "bert_tiny": text("bert", **_TINY),
    "distilbert": text("distilbert"),
    "roberta_base": text("roberta"),
    "vit_b16": vision(),
    "vit_tiny": vision(**_TINY),
}
