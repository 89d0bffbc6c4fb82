import json

import mlx.core as mx
import mlx_lm
import pytest

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.targets import families
from mlx_spec.targets.stock import StockTarget
from tests.support.arrays import normal
from tests.support.models import FIXTURES


def assert_decodes_as_mlx_lm(folder, **options):
    model, tokenizer = load(folder, **options)
    assert isinstance(model.target, StockTarget)
    expected = mlx_lm.generate(*mlx_lm.load(str(folder), **options), "one two three", max_tokens=12)
    assert generate(model, tokenizer, "one two three", max_tokens=12, prefill_step_size=4) == expected


def test_another_architecture_decodes_plainly_and_says_why(tiny, caplog):
    folder = tiny("qwen2", num_attention_heads=4)
    assert_decodes_as_mlx_lm(folder)
    assert "decodes plainly" in caplog.text
    assert "qwen2" in caplog.text
    with pytest.raises(MlxSpecError, match="cannot use a drafter"):
        load(folder, drafter=FIXTURES / "dflash")


def test_a_layer_that_differs_from_mlx_lms_is_not_trusted(tiny, monkeypatch, caplog):
    read_rope = families.read_rope
    monkeypatch.setattr(families, "read_rope", lambda module: read_rope(module)._replace(interleaved=True))
    assert_decodes_as_mlx_lm(tiny())
    assert "failed their check" in caplog.text


@pytest.mark.parametrize(
    ("key", "name", "outputs"), [("mlp.up_proj", "model.layers.1.mlp.up_proj", 192), ("lm_head", "lm_head", 512)]
)
def test_an_adapter_on_only_the_last_layer_or_the_head_is_honoured(tiny, tmp_path, key, name, outputs):
    parameters = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": [key]}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": parameters}))
    weights = {f"{name}.lora_a": normal(128, 2), f"{name}.lora_b": normal(2, outputs)}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    assert_decodes_as_mlx_lm(tiny(), adapter_path=str(tmp_path))
