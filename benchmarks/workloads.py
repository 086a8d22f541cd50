"""Architectures that people deploy, from their own libraries, at their usual sizes and with random weights.

Each is built from torchvision, transformers, diffusers or ultralytics, which is imported on demand.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

os.environ["YOLO_OFFLINE"] = "1"

Built = tuple[nn.Module, tuple[Tensor, ...]]
_TOKENS = 1000, 20000


class Field(nn.Module):
    """A library's model as a function of positional tensors, whose result is these fields side by side."""

    def __init__(self, body: nn.Module, *fields: str | int, keywords: Sequence[str] = ()) -> None:
        super().__init__()
        self.body, self.fields, self.keywords = body, fields, keywords

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.keywords, inputs, strict=False))
        result = self.body(*inputs[len(named) :], **named)
        return torch.cat([result[x] for x in self.fields], -1) if self.fields[1:] else result[self.fields[0]]


class MeanPooled(nn.Module):
    def __init__(self, tokens: nn.Module) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return (self.tokens(ids, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Crnn(nn.Module):
    """A text recogniser: VGG-11's first three stages, and a two-layer bidirectional LSTM."""

    def __init__(self) -> None:
        from torchvision.models import vgg11_bn

        super().__init__()
        self.features = vgg11_bn().features[:14]
        self.lstm = nn.LSTM(1024, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 96)

    def forward(self, lines: Tensor) -> Tensor:
        return self.head(self.lstm(self.features(lines).flatten(1, 2).transpose(1, 2))[0])


def _transformer(name: str, config: str, **options: Any) -> nn.Module:
    import transformers

    return getattr(transformers, name)(getattr(transformers, f"{config}Config")(**options))


def _images(batch: int, side: int, channels: int = 3) -> tuple[Tensor]:
    return (torch.randn(batch, channels, side, side),)


def _text(body: nn.Module, lengths: Tensor) -> Built:
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    tokens = Field(body, "last_hidden_state", keywords=("input_ids", "attention_mask"))
    return tokens, (torch.randint(*_TOKENS, mask.shape) * mask, mask)


def yolo11s(batch: int, side: int) -> Built:
    from ultralytics.nn.tasks import DetectionModel

    return Field(DetectionModel("yolo11s.yaml", verbose=False), 0), _images(batch, side)


def rtdetr(batch: int, side: int) -> Built:
    body = _transformer("RTDetrForObjectDetection", "RTDetr", num_labels=80)
    return Field(body, "logits", "pred_boxes"), _images(batch, side)


def segformer_b2(batch: int, side: int) -> Built:
    sizes = {"depths": [3, 4, 6, 3], "hidden_sizes": [64, 128, 320, 512], "decoder_hidden_size": 768}
    body = _transformer("SegformerForSemanticSegmentation", "Segformer", num_labels=150, **sizes)
    return Field(body, "logits"), _images(batch, side)


def deeplabv3(batch: int, side: int) -> Built:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return Field(deeplabv3_resnet50(weights_backbone=None), "out"), _images(batch, side)


def sam_encoder(batch: int, side: int) -> Built:
    body = _transformer("SamVisionModel", "SamVision", image_size=side, initializer_range=0.02)
    return Field(body, "last_hidden_state"), _images(batch, side)


def r3d_18(batch: int, side: int) -> Built:
    from torchvision.models import video

    return video.r3d_18(), (torch.randn(batch, 3, 16, side, side),)


def sd15_unet(batch: int, side: int) -> Built:
    from diffusers import UNet2DConditionModel

    inputs = *_images(batch, side, 4), torch.full((batch,), 500.0), torch.randn(batch, 77, 768)
    return Field(UNet2DConditionModel(sample_size=side, cross_attention_dim=768), "sample"), inputs


def vae_decoder(batch: int, side: int) -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)), _images(batch, side, 4)


def dit_b(batch: int, side: int) -> Built:
    from diffusers import DiTTransformer2DModel

    body = DiTTransformer2DModel(12, 64, num_layers=12, sample_size=side)
    return Field(body, "sample"), (*_images(batch, side, 4), torch.full((batch,), 500), torch.arange(batch))


def whisper_small_encoder(batch: int, frames: int) -> Built:
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    body = _transformer(
        "WhisperModel", "Whisper", decoder_layers=1, max_source_positions=frames // 2, **sizes
    )
    return Field(body.encoder, "last_hidden_state"), (torch.randn(batch, 80, frames),)


def wav2vec2(batch: int, samples: int) -> Built:
    return Field(_transformer("Wav2Vec2ForCTC", "Wav2Vec2"), "logits"), (torch.randn(batch, samples),)


def crnn(batch: int, width: int) -> Built:
    return Crnn(), (torch.randn(batch, 3, 16, width),)


def bert_dense(batch: int, length: int) -> Built:
    """Sentence embeddings of texts that are all as long."""
    return _embedder(torch.full((batch,), length))


def bert_ragged(batch: int, longest: int) -> Built:
    """The same for log-normal lengths, as in a queue of requests: about a quarter of the tokens are real."""
    lengths = (0.7 * torch.randn(batch)).exp().mul(longest / 5).clamp(8, longest).long()
    lengths[0] = longest
    return _embedder(lengths)


def _embedder(lengths: Tensor) -> Built:
    body = _transformer("BertModel", "Bert")
    body.pooler = None
    tokens, inputs = _text(body, lengths)
    return MeanPooled(tokens), inputs


def modernbert(batch: int, length: int) -> Built:
    return _text(_transformer("ModernBertModel", "ModernBert"), torch.full((batch,), length))


def deberta_v3(batch: int, length: int) -> Built:
    body = _transformer(
        "DebertaV2Model", "DebertaV2", hidden_size=768, num_hidden_layers=12, num_attention_heads=12,
        intermediate_size=3072, vocab_size=30000, relative_attention=True, position_buckets=256,
        pos_att_type=["p2c", "c2p"], share_att_key=True, norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )  # fmt: skip
    return _text(body, torch.full((batch,), length))


def qwen3_embedding(batch: int, length: int) -> Built:
    """12 of Qwen3-0.6B's 28 layers."""
    body = _transformer(
        "Qwen3Model", "Qwen3", hidden_size=1024, intermediate_size=3072, num_hidden_layers=12,
        num_attention_heads=16, num_key_value_heads=8, head_dim=128, vocab_size=30000, use_cache=False,
    )  # fmt: skip
    return _text(body, torch.full((batch,), length))


def dinov2_base(batch: int, side: int) -> Built:
    body = _transformer("Dinov2Model", "Dinov2", image_size=side, layerscale_value=0.3)
    return Field(body, "last_hidden_state"), _images(batch, side)


def t5_encoder(batch: int, length: int) -> Built:
    """That of T5 v1.1 base."""
    sizes = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12}
    body = _transformer("T5EncoderModel", "T5", feed_forward_proj="gated-gelu", **sizes)
    return _text(body, torch.full((batch,), length))


def vae_encoder(batch: int, side: int) -> Built:
    from diffusers.models.autoencoders.vae import Encoder

    return Encoder(3, 4, ("DownEncoderBlock2D",) * 4, (128, 256, 512, 512)), _images(batch, side)


def convnext_base(batch: int, side: int) -> Built:
    from torchvision.models.convnext import convnext_base as network

    return network(layer_scale=0.2), _images(batch, side)


def regnet_y_16gf(batch: int, side: int) -> Built:
    from torchvision.models.regnet import regnet_y_16gf as network

    return network(), _images(batch, side)


def fit_batch_norms(module: nn.Module, *inputs: Tensor) -> None:
    """Give batch norms the statistics of these inputs, and gains that leave no residual branch at zero."""
    norms = [each for each in module.eval().modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.3, 0.6)
        nn.init.uniform_(norm.bias, 0, 0.6)
        norm.train().momentum = 1
    if norms:
        with torch.no_grad():
            module(*inputs)
    for norm in norms:  # after a global pool, noise varies so little that FP16 could not resolve it
        norm.running_var.clamp_(min=0.1 * norm.running_mean**2)
    module.eval()


@functools.lru_cache(1)
def create(name: str, batch: int, size: int) -> Built:
    torch.manual_seed(0)
    make: Callable[[int, int], Built] = globals()[name]
    module, inputs = make(batch, size)
    fit_batch_norms(module, *(each[:2] for each in inputs))
    return module.requires_grad_(False), inputs
