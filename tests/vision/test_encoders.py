"""The image encoders, against the values that Transformers has computed and against its processors."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from mlx_spec import MlxSpecError
from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.files import read_json
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.select import select_backend
from mlx_spec.vision import smolvlm
from mlx_spec.vision.families import can_see, open_encoder
from tests.support.golden import golden
from tests.support.models import FIXTURES, assert_close, edit_json

# The fixture that has the images of each tower.
IMAGES = {
    "vision_qwen3_5": "vision_qwen3_5",
    "vision_qwen4": "vision_qwen3_5",
    "vision_gemma4": "vision_gemma4",
    "vision_gemma4_shared_kv": "vision_gemma4",
    "smolvlm_tower": "vision_gemma4",
}
FAMILIES = ["vision_qwen3_5", "vision_gemma4", "smolvlm_tower"]
ONE_TILE = 4  # of `smolvlm_tower`, in tokens
BYTES = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()))  # a tokenizer


def encoder_of(folder, backend=None, tokenizer=BYTES):
    backend = backend or select_backend("auto", mx.float32, precise=True)
    return open_encoder(folder, read_json(folder / "config.json"), tokenizer, backend)


def picture(name, letter="a"):
    return Image.open(FIXTURES / IMAGES[name] / "images" / f"{letter}.png").convert("RGB")


def embedding_of_a(name, encoder):
    return encoder.embed(picture(name), ONE_TILE if name == "smolvlm_tower" else None)


def count(encoder, width, height, max_tokens=None):
    return encoder.tokens(width, height, max_tokens).tokens.count(encoder.image_token)


def copy_of(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name, ignore=shutil.ignore_patterns("expected.*", "images"))


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.parametrize("backend_name", ["auto", "mlx"])
def test_the_embeddings_are_those_of_transformers(name, backend_name):
    encoder = encoder_of(FIXTURES / name, select_backend(backend_name, mx.float32, precise=True))
    assert_close(embedding_of_a(name, encoder), golden(name)["a.embeddings"], 2e-4)
    if name == "smolvlm_tower":
        assert_close(encoder.embed(picture(name), 2048), golden(name)["a.tiled_embeddings"], 2e-4)
    else:
        assert_close(encoder.embed(picture(name, "b"), None), golden(name)["b.embeddings"], 2e-4)


@pytest.mark.parametrize("name", IMAGES)
def test_the_embeddings_are_close_without_precise(name):
    expected = golden(name)["a.embeddings"]
    fast = select_backend("auto", mx.float32, precise=False)
    assert_close(embedding_of_a(name, encoder_of(FIXTURES / name, fast)), expected, 0.02)
    narrow = embedding_of_a(name, encoder_of(FIXTURES / name, Backend(mx.float16)))
    assert narrow.dtype == mx.bfloat16
    assert mx.linalg.norm(narrow - expected) < 0.05 * mx.linalg.norm(expected)


def test_the_tokens_are_those_of_transformers():
    for name in ("vision_qwen3_5", "vision_gemma4"):
        encoder = encoder_of(FIXTURES / name)
        case = read_json(FIXTURES / name / "expected.json")["cases"]["one_image"]
        tokens, grid = encoder.tokens(*picture(name).size, None)
        start = case["prompt_ids"].index(tokens[0])
        assert tokens == case["prompt_ids"][start : start + len(tokens)]
        assert tokens.count(encoder.image_token) == case["prompt_ids"].count(encoder.image_token)
        assert grid == ((4, 6) if name == "vision_qwen3_5" else None)
        assert encoder.is_bidirectional == (name == "vision_gemma4")
    assert not encoder_of(FIXTURES / "vision_gemma4_shared_kv").is_bidirectional


@pytest.mark.parametrize("has_gpu", [False, True])
def test_smolvlm_has_tiles_by_default_only_on_a_gpu(has_gpu, monkeypatch):
    monkeypatch.setattr(smolvlm, "on_gpu", lambda: has_gpu)
    encoder = encoder_of(FIXTURES / "smolvlm_tower")
    assert count(encoder, 10, 10) == ONE_TILE * (17 if has_gpu else 1)
    tile = "<fake_token_around_image>{}" + chr(encoder.image_token) * ONE_TILE
    rows = [tile.format(f"<row_{row}_col_1>") + tile.format(f"<row_{row}_col_2>") + "\n" for row in (1, 2)]
    text = "".join(rows) + "\n" + tile.format("<global-img>") + "<fake_token_around_image>"
    assert bytes(encoder.tokens(10, 10, 9 * ONE_TILE).tokens).decode() == text


@cache
def counting_encoder(name):
    """Return an encoder whose tower only gives a row for each token that the processor's pixels make."""
    encoder = encoder_of(FIXTURES / name)
    patches_per_token = {"vision_qwen3_5": 4, "vision_gemma4": 9}.get(name)

    def tower(pixels, rows=None, columns=None):
        if patches_per_token is None:
            assert pixels.shape == (3, 32, 32)
            return mx.zeros(ONE_TILE)
        assert len(pixels) == rows * columns * patches_per_token
        return mx.zeros(rows * columns)

    encoder._tower = tower
    return encoder


SIDES = st.integers(1, 40) | st.integers(1, 700)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(SIDES, SIDES, st.none() | st.integers(1, 150))
@example(1, 1, None)
@example(1, 20000, None)
@example(20000, 1, 9)
@example(3, 3, 1)
@example(3, 128, 150)
def test_tokens_and_embeddings_agree_and_keep_to_the_limit(name, width, height, max_tokens):
    encoder = counting_encoder(name)
    tokens = count(encoder, width, height, max_tokens)
    assert len(encoder.embed(Image.new("RGB", (width, height)), max_tokens)) == tokens
    least = {"vision_qwen3_5": 4, "vision_gemma4": 70, "smolvlm_tower": ONE_TILE}[name]
    assert 0 < tokens <= max(least, max_tokens or 2048)


@settings(max_examples=10)
@given(st.integers(4, 700), st.integers(4, 700))
def test_the_default_size_is_the_processors_own(width, height):
    image = Image.new("RGB", (width, height))
    qwen = counting_encoder("vision_qwen3_5")
    _, rows, columns = qwen._processor(image)["image_grid_thw"][0]
    assert qwen.tokens(width, height, None).grid == (rows // 2, columns // 2)
    gemma = counting_encoder("vision_gemma4")
    assert count(gemma, width, height) == gemma._processor(image)["num_soft_tokens_per_image"][0]


def test_a_large_image_gets_as_many_tokens_as_the_limit_allows(tmp_path):
    folder = copy_of("vision_qwen3_5", tmp_path)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 16777216, "shortest_edge": 65536})
    qwen = encoder_of(folder)
    assert [count(qwen, 4032, 3024, limit) for limit in (None, 1, 20000)] == [52 * 39, 9 * 6, 11844]
    gemma = encoder_of(FIXTURES / "vision_gemma4")
    assert [count(gemma, 99, 99, limit) for limit in (1, 255, 256, 5000)] == [8**2, 11**2, 16**2, 33**2]


@pytest.mark.parametrize(
    ("name", "quantized", "mode"),
    [
        ("vision_qwen3_5", "merger.linear_fc2", "affine"),
        ("vision_gemma4_shared_kv", "embedding_projection", "mxfp4"),
        ("vision_gemma4_shared_kv", "embedding_projection", "nvfp4"),
        ("smolvlm_tower", "modality_projection.proj", "affine"),
    ],
)
def test_the_layout_of_mlx_vlm(name, quantized, mode, tmp_path):
    """It has other prefixes, convolutions with the channel last, and a few quantized layers."""
    original = mx.load(str(FIXTURES / name / "model.safetensors"))
    converted = {}
    for key, array in original.items():
        new_key = key.replace("model.visual.", "vision_tower.").removeprefix("model.")
        converted[new_key] = mx.moveaxis(array, 1, -1) if array.ndim > 3 else array
        if key.endswith(f"{quantized}.weight"):
            parts = mx.quantize(array.astype(mx.float32), mode=mode)
            stem = new_key.removesuffix("weight")
            converted |= {stem + part: x for part, x in zip(("weight", "scales", "biases"), parts, strict=False)}
            original[key] = mx.dequantize(*parts, mode=mode)
    results = []
    for layout, arrays in (("original", original), ("converted", converted)):
        folder = copy_of(name, tmp_path / layout)
        mx.save_safetensors(str(folder / "model.safetensors"), arrays)
        results.append(embedding_of_a(name, encoder_of(folder)))
    assert_close(*results, 2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deepstack_visual_indexes": [1]}, "DeepStack"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"depth": 3}, "has no tensor blocks.2"),
        ({"intermediate_size": 64}, "of shape"),
        ({"num_heads": None}, "num_heads"),
    ],
)
def test_a_tower_that_cannot_run_is_refused(changes, message, tmp_path):
    folder = copy_of("vision_qwen3_5", tmp_path)
    edit_json(folder / "config.json", vision_config=read_json(folder / "config.json")["vision_config"] | changes)
    with pytest.raises(MlxSpecError, match=message):
        encoder_of(folder).embed(picture("vision_qwen3_5"), None)


def test_a_folder_without_the_processor_or_the_tower_is_refused(tmp_path):
    folder = copy_of("vision_qwen3_5", tmp_path)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(MlxSpecError, match="no settings for its image processor"):
        encoder_of(folder)
    shutil.copy(FIXTURES / "target_qwen3_5/model.safetensors", folder)
    with pytest.raises(MlxSpecError, match="without its vision tower"):
        encoder_of(folder)


def test_which_models_can_see():
    config = read_json(FIXTURES / "vision_gemma4/config.json")
    assert can_see(config)
    assert not can_see(config | {"model_type": "gemma4_unified"})
    assert not can_see(read_json(FIXTURES / "target_gemma4/config.json"))


@pytest.mark.slow
def test_the_table_of_families_imports_no_processor():
    code = "import sys, mlx_spec.vision.families; assert not [name for name in sys.modules if '_pil_' in name]"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_real_smolvlm_has_the_tokens_of_transformers_and_loses_little_in_int16():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    expected = json.loads((FIXTURES / "smolvlm/expected.json").read_text())["models"][name]
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    tokenizer = read_tokenizer(folder, {}, {})
    precise = encoder_of(folder, tokenizer=tokenizer)
    image = Image.open(FIXTURES / "smolvlm/images/word.png").convert("RGB")
    for case, max_tokens in (("word.whole", 64), ("word.tiles", 2048)):
        tokens = precise.tokens(*image.size, max_tokens).tokens
        assert tokens == expected["cases"][case]["prompt_ids"][3 : 3 + len(tokens)]
    fast = encoder_of(folder, select_backend("auto", mx.float32, precise=False), tokenizer)
    first, second = (np.array(encoder.embed(image, 64), dtype=np.float64) for encoder in (precise, fast))
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    assert cosines.min() > 0.9999
