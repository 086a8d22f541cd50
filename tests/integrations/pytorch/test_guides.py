"""The guides' examples, run with the real libraries on tiny random models under the real models' names."""

import contextlib
import json
import string
from pathlib import Path

import numpy as np
import pytest

import tensorgraft as tg
from tests.backends.cuda.test_packing import packs
from tests.integrations.pytorch.modules import assert_close, torch
from tests.manual import pages

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("guides")  # so that one process imports the libraries

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.manual_seed(0)
    with contextlib.chdir(tmp_path):
        yield


def run(page, blocks=slice(None), **scope):
    for example in list(pages.examples(Path("docs", page)))[blocks]:
        exec(compile("\n" * example.line + example.code, page, "exec"), scope)
    return scope


def save(name, *parts):
    for part in parts:
        part.save_pretrained(name)


def letters():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.BertTokenizer(vocabulary, model_max_length=32)


def test_sentence_transformers_encodes_with_a_compiled_module_and_a_file_gives_the_same_vectors():
    library = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    config = transformers.BertConfig(vocab_size=31, max_position_embeddings=32, **TINY)
    save(name, transformers.BertModel(config), letters())
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list(string.ascii_lowercase), n)) for n in random.integers(1, 20, 64)]

    scope = run("embeddings.md", texts=texts)
    original, embedder = library.SentenceTransformer(name), scope["embedder"]
    assert embedder[0].model.summary().compiled_fraction == 1
    for found, wanted in (
        (embedder.encode(texts, batch_size=5), original.encode(texts)),
        (scope["query"], original.encode(["A query"])),
    ):
        assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)
    embedder[0].model.close()
    with pytest.raises(tg.DeviceError, match="closed"):  # so it was the engine that answered
        embedder.encode(texts)


def test_a_hugging_face_encoder_skips_its_padding(always_packed):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=31, **TINY)).eval()
    tokens = letters()(["a b c d", "e", "f g"], padding=True, return_tensors="pt")
    shapes = [tuple(array.shape) for array in tokens.values()]
    engine = tg.compile(model, tokens, device="interpreter", shapes=shapes, skip_padding=True, check=False)
    assert packs(engine.grafted.whole()) == [True]
    found, wanted = engine(**tokens), model(**tokens)
    real = tokens["attention_mask"][..., None]
    torch.testing.assert_close(found.last_hidden_state, wanted.last_hidden_state * real, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.pooler_output, wanted.pooler_output, atol=1e-4, rtol=0)


def test_a_diffusers_pipeline_draws_the_same_image_with_a_compiled_unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"],
        cross_attention_dim=16, attention_head_dim=2, **blocks,
    )  # fmt: skip
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=31, **TINY))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    original = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks), text, letters(), unet, scheduler, None, None, None, False
    )
    save("stable-diffusion-v1-5/stable-diffusion-v1-5", original)

    def draw(pipe):
        options = {"num_inference_steps": 3, "output_type": "np", "generator": torch.manual_seed(1)}
        return pipe(["a b", "c"], **options).images

    pipe = run("diffusion.md")["pipe"]
    assert pipe.unet.summary().compiled_fraction > 0.99
    assert_close(draw(pipe), draw(original.to(pipe.device)), 1e-2 if pipe.device.type == "cuda" else 1e-3)
    latents, words = (torch.ones(shape, device=pipe.device) for shape in ((1, 4, 8, 8), (1, 32, 16)))
    assert type(pipe.unet(latents, 7, words)) is type(unet(latents, 7, words))


def test_a_transformers_pipeline_recognises_speech_of_any_duration_with_a_compiled_model():
    name = "facebook/wav2vec2-base-960h"
    Path("vocab.json").write_text(
        json.dumps({c: n for n, c in enumerate(["<pad>", "<unk>", "|", *"ABCDEFGH"])})
    )
    config = transformers.Wav2Vec2Config(
        vocab_size=11, conv_dim=(8, 8), conv_kernel=(10, 3), conv_stride=(5, 2), initializer_range=1.0,
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **TINY,
    )  # fmt: skip
    tokenizer = transformers.Wav2Vec2CTCTokenizer("vocab.json")
    save(name, transformers.Wav2Vec2ForCTC(config), tokenizer, transformers.Wav2Vec2FeatureExtractor())
    clip = np.random.default_rng(0).standard_normal(400, np.float32)

    fast = run("speech.md", slice(1), clip=clip)["recognise"]
    original = transformers.pipeline("automatic-speech-recognition", name)
    assert fast.model.summary().compiled_fraction == 1
    for samples in (clip, clip[:133]):
        assert fast(samples) == original(samples) and len(set(fast(samples)["text"])) > 2


def test_whisper_generates_the_same_text_with_a_compiled_encoder():
    name, sizes = "openai/whisper-tiny", {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=27, d_model=16, max_source_positions=50, init_std=1.0, begin_suppress_tokens=None,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=6, decoder_start_token_id=0, suppress_tokens=[0]
    )
    words = {
        word: number
        for number, word in enumerate(["<|endoftext|>", *string.ascii_lowercase, "<|notimestamps|>"])
    }
    save(
        name,
        model,
        transformers.WhisperTokenizer(words, []),
        transformers.WhisperFeatureExtractor(chunk_length=1),
    )
    clip, pipeline = np.random.default_rng(0).standard_normal(4000, np.float32), transformers.pipeline

    scope = run("speech.md", slice(1, None), clip=clip, pipeline=pipeline, tg=tg)
    assert scope["whisper"].encoder.summary().compiled_fraction == 1
    assert scope["text"] == pipeline("automatic-speech-recognition", name)(clip)["text"] != ""


def test_a_decoder_step_takes_and_updates_a_cache_of_any_length():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, **TINY)).eval()

    def step(batch, past):
        ids = torch.arange(batch * (past + 1)).view(batch, -1) % 31
        cache = model(ids[:, :-1]).past_key_values
        return {"input_ids": ids[:, -1:], "attention_mask": torch.ones_like(ids), "past_key_values": cache}

    fast = tg.compile(model, step(1, 5), device="cpu")
    for batch, past in ((1, 1), (3, 9)):
        ours, theirs = step(batch, past), step(batch, past)
        found, wanted = fast(**ours), model(**theirs)
        assert type(found) is type(wanted) and found.past_key_values is ours["past_key_values"]
        assert_close(found.logits, wanted.logits)
        assert_close(found.past_key_values.layers[0].keys, wanted.past_key_values.layers[0].keys)


def test_a_prompt_returns_its_cache_unless_it_is_asked_not_to():
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=31, n_layer=1, n_embd=8, n_head=2)
    ).eval()
    ids = torch.arange(12).view(2, 6)
    fast = tg.compile(model, {"input_ids": ids[:, :4], "attention_mask": ids[:, :4] * 0 + 1}, device="cpu")
    given = {"input_ids": ids, "attention_mask": (ids < 10).long()}
    found, wanted = fast(**given).past_key_values, model(**given).past_key_values
    assert type(found) is type(wanted)
    assert_close(found.layers[0].values, wanted.layers[0].values)
    assert_close(dict(fast(**given, use_cache=False)), dict(model(**given, use_cache=False)))
