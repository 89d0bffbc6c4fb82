"""Tests where the sampling defaults of `chat` and `serve` come from."""

import json

import pytest

from mlx_spec.zoo.sampling import recommended_sampling

QWEN = {"model_type": "qwen3_5", "hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 248320}
MILD = {"temperature": 0.7, "top_p": 0.9}


def settings(folder, name, config, generation_config=None):
    (folder / "config.json").write_text(json.dumps(config))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(generation_config)
    return recommended_sampling(name, folder)


@pytest.mark.parametrize(
    ("name", "generation_config"),
    [
        ("qwen3.5-9b", '{"temperature": 2}'),
        ("mlx-community/Qwen3.5-9B-4bit", '{"temperature": 2}'),
        ("./my-copy", None),
    ],
)
def test_a_card_has_settings_for_thinking_and_for_not(tmp_path, name, generation_config):
    found = settings(tmp_path, name, QWEN, generation_config)
    common = {"top_k": 20, "presence_penalty": 1.5}
    assert found.for_mode(is_thinking=True) == {"temperature": 1.0, "top_p": 0.95, **common}
    assert found.for_mode(is_thinking=False) == {"temperature": 0.7, "top_p": 0.8, **common}


@pytest.mark.parametrize(
    ("generation_config", "expected", "warns"),
    [
        (None, MILD, False),
        ('{"eos_token_id": 2}', MILD, False),
        ('{"do_sample": true, "temperature": 0.6, "top_k": -1}', {"temperature": 0.6, "top_k": 0}, False),
        ('{"do_sample": true, "top_p": 0.95, "top_k": null}', {"temperature": 1.0, "top_p": 0.95}, False),
        ('{"do_sample": false, "temperature": 0.6}', {"temperature": 0.0}, False),
        ('{"temperature": "warm"}', MILD, True),
        ('{"temperature": 0.6', MILD, True),
    ],
)
def test_a_model_without_a_card(tmp_path, caplog, generation_config, expected, warns):
    found = settings(tmp_path, "me/model", {**QWEN, "hidden_size": 64}, generation_config)
    assert (found.thinking, found.non_thinking) == (expected, expected)
    assert ("are ignored" in caplog.text) == warns
