"""The table of the model families that run natively. Each has a module here that reads mlx-lm's layers."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.nn as nn

from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.families import gemma3, gemma4, gpt_oss, llama, qwen3, qwen3_5, qwen4
from mlx_spec.targets.native.from_mlx_lm import NotNative, ReadLayer


class Family(NamedTuple):
    """How the models of one family are read.

    Attributes:
        read_spec: Describes the mixer of one of mlx-lm's decoder layers, without evaluating any large weight.
        read_layer: Returns our version of such a layer, with its weights packed for the backend.
        tries_float16: Whether an M1 or M2 may run the layers in float16. Set it only if others run float16 builds of
            the family. Some families, such as Gemma, overflow at once.
        layer_windows: Returns each layer's sliding window, if mlx-lm's layers do not know their own. The two readers
            then find it in `layer.window`.
        complete: Returns the target with what the family adds around its layers. Such a family cannot try float16.
        is_in_mlx_lm: Whether mlx-lm can run the family. If not, its layers have no self-test, and it cannot be wrapped.
    """

    read_spec: Callable[[nn.Module, Backend], AttentionSpec | DeltaSpec]
    read_layer: ReadLayer
    tries_float16: bool = False
    layer_windows: Callable[[nn.Module], list[int]] | None = None
    complete: Callable[[NativeTarget, nn.Module], NativeTarget] = lambda target, text_model: target
    is_in_mlx_lm: bool = True

    def language_model(self, model: nn.Module) -> nn.Module:
        """Return the module that holds the body (`model`), the head (`lm_head`) and the sizes (`args`)."""
        text_model = model.get("language_model", model)
        if self.layer_windows is not None:
            for layer, window in zip(text_model.model.layers, self.layer_windows(text_model), strict=True):
                layer.window = window
        return text_model


_LLAMA = Family(llama.read_spec, llama.read_layer, tries_float16=True)
_GEMMA3 = Family(gemma3.read_spec, gemma3.read_layer, layer_windows=gemma3.layer_windows, complete=gemma3.complete)
_GEMMA4 = Family(gemma4.read_spec, gemma4.read_layer, complete=gemma4.complete)
_QWEN4 = Family(qwen4.read_spec, qwen4.read_layer, complete=qwen4.complete, is_in_mlx_lm=False)
# A key is the module of `mlx_lm.models` that has the model's class, or else its model type. A Mistral's is "llama".
FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "smollm3", "smolvlm", "idefics3"), _LLAMA),
    **dict.fromkeys(("qwen3", "qwen3_moe"), Family(qwen3.read_spec, qwen3.read_layer, tries_float16=True)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Family(qwen3_5.read_spec, qwen3_5.read_layer, tries_float16=True)),
    **dict.fromkeys(qwen4.MODEL_TYPES, _QWEN4),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA3),
    **dict.fromkeys(("gemma4", "gemma4_text"), _GEMMA4),
    "gpt_oss": Family(gpt_oss.read_spec, gpt_oss.read_layer, layer_windows=gpt_oss.layer_windows),
}


def family_of(model: nn.Module) -> Family:
    """Return the family of a model that has been loaded as mlx-lm's modules, or raise `NotNative`."""
    architecture = type(model).__module__.rpartition(".")[2]
    if architecture not in FAMILIES:
        raise NotNative(f"its architecture, {architecture}, has no native implementation")
    return FAMILIES[architecture]
