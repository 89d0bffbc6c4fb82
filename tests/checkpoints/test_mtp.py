"""Qwen3.5's MTP head, in each of the ways that it is stored."""

import json
import shutil
from functools import partial

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mlx_spec import MlxSpecError, draft, load
from mlx_spec.checkpoints.mtp import MTP_FILE, has_mtp, is_mtp_tensor, read_mtp
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.sampling import log_softmax
from tests.support.models import (
    FIXTURES,
    HYBRID,
    assert_close,
    assert_same_bits,
    edit_json,
    load_mlx_lm_model,
    native_target,
)

SPLIT = FIXTURES / "qwen3_5_mtp_split"
SPLIT_4BIT = FIXTURES / "qwen3_5_mtp_split_4bit"
GOLDEN = mx.load(str(FIXTURES / "qwen3_5_mtp/expected.safetensors"))
PROMPT = mx.load(str(HYBRID / "expected.safetensors"))["input_ids"].tolist()[:22]
ROWS = GOLDEN["target_hidden"].shape[0]
FORMATS = {
    "affine 4": {"bits": 4, "group_size": 64},
    "affine 6": {"bits": 6, "group_size": 32},
    "mxfp4": {"mode": "mxfp4"},
    "mxfp8": {"mode": "mxfp8"},
    "nvfp4": {"mode": "nvfp4"},
}


def arrays_of(folder):
    return mx.load(str(folder / "model.safetensors"))


def original_head(added=0):
    """Return the target's head with no prefix, in float32, and with `added` added to its norms."""
    head = {}
    for name, array in arrays_of(HYBRID).items():
        if name.startswith("mtp."):
            offset = added if "norm" in name else 0
            head[name.removeprefix("mtp.")] = array.astype(mx.float32) + offset
    return head


def prefixed(head, prefix):
    return {prefix + name: array for name, array in head.items()}


def write(folder, like, arrays):
    """Copy the folder `like`, with other tensors."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return folder


def quantized(head, options):
    """Return the head with its matrices quantized, and the dense head that has exactly the same values."""
    packed = dict(head)
    dense = dict(head)
    for name, array in head.items():
        if array.ndim > 1:
            parts = mx.quantize(array, **options)
            names = [name.removesuffix("weight") + part for part in ("weight", "scales", "biases")]
            packed.update(zip(names, parts, strict=False))
            dense[name] = mx.dequantize(*parts, **options, dtype=mx.float32)
    return packed, dense


def hidden_states(folder, backend=None, target=HYBRID, bits=None):
    backend = (backend or Backend()).as_precise()
    head = read_mtp(folder, native_target(target, backend), backend, bits)
    return head(GOLDEN["token_ids"][:ROWS], GOLDEN["target_hidden"], [head.start()], [TreeLayout.chain(0, ROWS)])


def assert_drafts_as_published(model):
    tree = draft(model, PROMPT, 16)
    expected = log_softmax(GOLDEN["logits"][ROWS - 1])
    children = tree.children(0)
    assert len(children) > 1
    drafted = [tree.logprobs[node] for node in children]
    published = [expected[tree.tokens[node]].item() for node in children]
    assert_close(drafted, published, atol=1e-3)


def test_a_head_that_mlx_vlm_split_off_gives_the_golden_values(backend):
    assert_close(hidden_states(SPLIT, backend), GOLDEN["hidden"][:ROWS])


def test_a_standalone_head_can_be_named_as_the_drafter():
    model, _ = load(HYBRID, drafter=SPLIT, precise=True)
    assert_drafts_as_published(model)


def test_a_head_that_mlx_vlm_quantized_is_the_dense_one_quantized_once(backend, monkeypatch):
    # The fixture was quantized on a CPU, which rounds a tie to the even code. A GPU rounds it up.
    monkeypatch.setattr(mx, "quantize", partial(mx.quantize, stream=mx.cpu))
    expected = hidden_states(SPLIT, backend, bits=4)
    assert_close(hidden_states(SPLIT_4BIT, backend), expected)
    assert_close(hidden_states(SPLIT_4BIT, backend, bits=2), expected)


def test_a_standalone_heads_norms_are_taken_as_they_are_even_if_small(tmp_path):
    head = original_head(added=1)
    head["pre_fc_norm_embedding.weight"] /= 16
    head["fc.weight"][:, :128] *= 16
    assert_close(hidden_states(write(tmp_path / "head", SPLIT, head)), GOLDEN["hidden"][:ROWS])


@pytest.mark.parametrize("added", [0, 1], ids=["as stored", "with the 1 added to its norms"])
@pytest.mark.parametrize("prefix", ["mtp.", "language_model.mtp.", "model.language_model.mtp."])
def test_a_model_drafts_with_its_own_head_under_any_prefix(prefix, added, tmp_path):
    target = dict(tree_flatten(load_mlx_lm_model(HYBRID).parameters()))
    folder = write(tmp_path / "model", HYBRID, target | prefixed(original_head(added), prefix))
    model, _ = load(folder, drafter=folder, precise=True)
    assert_drafts_as_published(model)


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_head_among_a_converted_models_tensors_leaves_its_logits_alone(tiny, kind, bits, tmp_path):
    without_head = tiny(kind, bits)
    head = arrays_of(SPLIT_4BIT if bits else SPLIT)
    with_head = write(tmp_path / "model", without_head, arrays_of(without_head) | prefixed(head, "language_model.mtp."))
    assert has_mtp(with_head, 128)
    assert not has_mtp(without_head, 128)
    assert_same_bits(
        load_mlx_lm_model(with_head)(mx.array([PROMPT])), load_mlx_lm_model(without_head)(mx.array([PROMPT]))
    )


@pytest.mark.parametrize("prefix", ["mtp.", "language_model.mtp."])
def test_a_conversion_keeps_the_head(prefix, tmp_path):
    target = {name: array for name, array in arrays_of(HYBRID).items() if not name.startswith("mtp.")}
    source = write(tmp_path / "model", HYBRID, target | prefixed(original_head(), prefix))
    model, _ = load(source, bits=4, drafter=None)
    assert set(mx.load(str(model.folder / MTP_FILE))) == set(prefixed(original_head(), "mtp."))
    assert has_mtp(model.folder, 128)
    assert_close(hidden_states(model.folder), GOLDEN["hidden"][:ROWS])


def test_a_head_in_a_file_of_its_own_is_not_mixed_with_one_in_the_shards(tmp_path):
    folder = write(tmp_path / "model", HYBRID, prefixed(arrays_of(SPLIT_4BIT), "language_model.mtp."))
    mx.save_safetensors(str(folder / MTP_FILE), prefixed(original_head(), "mtp."))
    assert_close(hidden_states(folder), GOLDEN["hidden"][:ROWS])


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_head_gives_what_its_dequantized_weights_do(backend, name, tmp_path):
    packed, dense = quantized(original_head(), FORMATS[name])
    folder = write(tmp_path / "packed", HYBRID, prefixed(packed, "language_model.mtp."))
    reference = write(tmp_path / "dense", HYBRID, prefixed(dense, "mtp."))
    assert_close(hidden_states(folder, backend), hidden_states(reference))


def separate_experts(head):
    result = {}
    for name, array in head.items():
        if "switch_mlp" in name:
            result |= {name.replace("switch_mlp", f"experts.{index}"): expert for index, expert in enumerate(array)}
        else:
            result[name] = array
    return result


def fused_experts(head):
    result = dict(head)
    for part, suffix in (("weight", ""), ("scales", "_scales")):
        gate = result.pop(f"layers.0.mlp.switch_mlp.gate_proj.{part}")
        up = result.pop(f"layers.0.mlp.switch_mlp.up_proj.{part}")
        down = result.pop(f"layers.0.mlp.switch_mlp.down_proj.{part}")
        result[f"layers.0.mlp.experts.gate_up_proj{suffix}"] = mx.concatenate([gate, up], axis=1)
        result[f"layers.0.mlp.experts.down_proj{suffix}"] = down
    return result


@pytest.mark.parametrize(
    ("name", "arrange"),
    [("affine 4", dict), ("affine 4", separate_experts), ("mxfp4", separate_experts), ("mxfp8", fused_experts)],
)
def test_quantized_experts_give_what_their_dequantized_weights_do(tiny, name, arrange, tmp_path):
    target = tiny("qwen3_5_moe", 0)
    head = {key: array for key, array in original_head(added=1).items() if not key.startswith("layers.")}
    head |= prefixed(dict(tree_flatten(load_mlx_lm_model(target).layers[1].parameters())), "layers.0.")
    packed, dense = quantized(head, FORMATS[name])
    folder = write(tmp_path / "packed", target, prefixed(arrange(packed), "language_model.mtp."))
    reference = write(tmp_path / "dense", target, prefixed(dense, "mtp."))
    assert_close(hidden_states(folder, target=target), hidden_states(reference, target=target))


def test_a_heads_tensors_are_recognized_by_a_whole_component_of_their_name():
    assert all(map(is_mtp_tensor, ["mtp.fc.weight", "language_model.mtp.norm.weight", "model.mtp.fc.scales"]))
    assert not any(map(is_mtp_tensor, ["fc.weight", "model.smtp.weight", "mtp_head.weight", "model.layers.0.mlp.bias"]))


@pytest.mark.parametrize("bits", [None, 4])
def test_a_standalone_head_is_refused_as_the_model(bits):
    with pytest.raises(MlxSpecError, match="is a drafter, not a model"):
        load(SPLIT, bits=bits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 256}, "made for another model: its target has hidden_size 256, and this one 128"),
        ({"vocab_size": 1024}, "made for another model: its target has vocab_size 1024, and this one 512"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"intermediate_size": 64}, "mlp.gate_proj.weight of shape"),
        ({"num_attention_heads": "two"}, "do not fit its config"),
    ],
)
def test_a_standalone_head_whose_config_does_not_fit_is_refused(changes, message, tmp_path):
    config = shutil.copytree(SPLIT, tmp_path / "head") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | changes)
    with pytest.raises(MlxSpecError, match=message) as caught:
        load(HYBRID, drafter=config.parent)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.biases": None}, "has no tensor fc.biases"),
        ({"fc.weight": None}, "do not fit its config"),
        ({"fc.scales": mx.ones((128, 0))}, "do not fit its config"),
        ({"fc.scales": mx.ones((128, 4), mx.uint8)}, "Cannot infer the quantization mode of fc"),
        ({"layers.1.input_layernorm.weight": mx.ones(128)}, "does not use, such as layers.1"),
    ],
)
def test_a_standalone_head_with_wrong_tensors_is_refused(changes, message, tmp_path):
    arrays = {name: array for name, array in (arrays_of(SPLIT_4BIT) | changes).items() if array is not None}
    with pytest.raises(MlxSpecError, match=message):
        load(HYBRID, drafter=write(tmp_path / "head", SPLIT_4BIT, arrays))


def test_a_standalone_head_with_a_truncated_or_missing_file_is_refused(tmp_path):
    file = shutil.copytree(SPLIT, tmp_path / "head") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(MlxSpecError, match="safetensors is damaged"):
        load(HYBRID, drafter=file.parent)
    file.unlink()
    with pytest.raises(MlxSpecError, match="has no model"):
        load(HYBRID, drafter=file.parent)
