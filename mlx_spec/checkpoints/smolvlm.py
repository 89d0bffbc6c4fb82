"""SmolVLM's language model. It is a Llama, but mlx-lm does not know its config or the names of its tensors."""

import re
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama

MODEL_TYPES = ("idefics3", "smolvlm")
# A config leaves these out where they have Transformers' default values.
DEFAULTS = {"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6}
# The first prefix is that of the original, and the second that of mlx-vlm's builds.
LANGUAGE_MODEL_PREFIX = re.compile(r"^(model\.text_model|language_model)\.")
OWN_TENSOR = re.compile(r"model\.(embed_tokens|layers|norm)\.|lm_head\.")


class SmolVlmArgs(llama.ModelArgs):
    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> llama.ModelArgs:
        settings = {**DEFAULTS, **config["text_config"], "tie_word_embeddings": False}
        return llama.ModelArgs.from_dict({**settings, **(settings.get("rope_parameters") or {})})


class SmolVlmModel(llama.Model):
    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Return the language model's tensors under mlx-lm's names."""
        renamed = {}
        for name, array in weights.items():
            renamed[LANGUAGE_MODEL_PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")] = array
        return {name: array for name, array in renamed.items() if OWN_TENSOR.match(name)}


def model_classes(config: dict[str, Any]) -> tuple[type, type]:
    """Serve as the `get_model_classes` of mlx-lm's `load_model`."""
    return SmolVlmModel, SmolVlmArgs
