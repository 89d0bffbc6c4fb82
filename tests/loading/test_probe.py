"""A probe's saved result is reused only for the same model, adapter, config and thinking mode."""

import json

import mlx.core as mx
import pytest

from mlx_spec import load
from mlx_spec.cli.main import run
from mlx_spec.loading import drafter
from tests.support.arrays import normal
from tests.support.models import HYBRID


@pytest.fixture
def probed(monkeypatch, empty_cache):
    """Return a list that collects the end of the prompt of each probe that runs."""
    endings = []
    probe = drafter.probe

    def recording(model, tokenizer, prompt, path):
        endings.append(tokenizer.decode(prompt).rpartition("assistant\n")[2])
        return probe(model, tokenizer, prompt, path)

    monkeypatch.setattr(drafter, "probe", recording)
    return endings


def test_a_drafter_is_probed_once_in_each_thinking_mode_that_is_used(reciter, probed):
    generate = ["generate", "--model", str(reciter), "-p", "Hi", "-m", "1"]
    assert run(generate) == 0
    assert run(generate) == 0
    assert probed == ["<think>\n\n</think>\n\n"]
    assert run([*generate, "--think"]) == 0
    load(reciter)  # In Python the model thinks by default, and that mode has now been probed.
    assert probed[1:] == ["<think>\n"]


def test_a_drafter_that_fails_its_probe_under_an_adapter_is_still_used_for_the_base_model(reciter, probed, tmp_path):
    lora = {"rank": 64, "scale": 20.0, "dropout": 0.0, "keys": ["mlp.down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))
    name = "language_model.model.layers.7.mlp.down_proj"
    weights = {f"{name}.lora_a": normal(128, 64), f"{name}.lora_b": normal(64, 128)}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    assert load(reciter, adapter_path=str(tmp_path), lookup=False)[0].drafter is None
    assert load(reciter, lookup=False)[0].drafter == "its own MTP head"
    assert load(reciter, adapter_path=str(tmp_path), lookup=False)[0].drafter is None


def test_a_config_override_and_doctor_recheck_each_cause_a_new_probe(reciter, probed):
    load(reciter)
    load(reciter, model_config={"tie_word_embeddings": False})
    assert len(probed) == 2
    assert run(["doctor", "--recheck"]) == 0
    load(reciter)
    assert len(probed) == 3


def test_the_probe_of_a_base_model_does_not_warn_of_its_missing_chat_template(probed, caplog):
    _, tokenizer = load(HYBRID)
    assert not tokenizer.has_chat_template
    assert len(probed) == 1
    assert "chat template" not in caplog.text
