"""A pair in the form that is trained, and the conversion of existing checkpoints to that form.

The parameters are one flat dictionary of float32 arrays, under the names that they have in the exported files.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig, LayerConfig
from mlx_spec.drafters.weaver import WeaverCheckpoint, WeaverConfig
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, Norm

Parameters = dict[str, mx.array]
# The weights of one module: a norm's weight alone, a norm, or matrices that are fused into one with all their outputs.
ModuleWeights = mx.array | Norm | list[Matrix]

WEAVER_PREFIX = "weaver."


class TrainablePair(NamedTuple):
    """The shapes and parameters of a DFlash and its Weaver."""

    dflash: DFlashConfig
    weaver: WeaverConfig
    parameters: Parameters  # If the DFlash is frozen, these are only the Weaver's.

    @property
    def parameter_count(self) -> int:
        return sum(value.size for value in self.parameters.values())

    @property
    def weaver_intermediate_size(self) -> int:
        return self.parameters[WEAVER_PREFIX + "blocks.0.down_proj.weight"].shape[1]


def dflash_parameters(checkpoint: DFlashCheckpoint) -> Parameters:
    """Return a DFlash's weights, dequantized, under their names in z-lab's layout."""
    parameters = _flatten({"fc": [checkpoint.fc], "hidden_norm": checkpoint.context_norm, "norm": checkpoint.norm})
    for index, (config, layer) in enumerate(zip(checkpoint.config.layers, checkpoint.layers, strict=True)):
        parameters |= _split_qkv(layer.qkv, config, prefix=f"layers.{index}.self_attn.")
        modules: dict[str, ModuleWeights] = {
            "input_layernorm": layer.attention_norm,
            "post_attention_layernorm": layer.mlp_norm,
            "self_attn.q_norm": layer.q_norm,
            "self_attn.k_norm": layer.k_norm,
            "self_attn.o_proj": [layer.out],
            "mlp.gate_proj": [layer.gate],
            "mlp.up_proj": [layer.up],
            "mlp.down_proj": [layer.down],
        }
        parameters |= _flatten(modules, prefix=f"layers.{index}.")
    return parameters


def weaver_parameters(checkpoint: WeaverCheckpoint) -> Parameters | None:
    """Return a Weaver's weights, dequantized. Return None unless it can be trained: version 2, with one layer."""
    block = checkpoint.blocks[0]
    if block.gate is None or len(checkpoint.blocks) > 1:
        return None
    modules: dict[str, ModuleWeights] = {
        "output_norm": checkpoint.state_norm,
        "proposal_in": [checkpoint.state_in],
        "embed_norm": checkpoint.token_norm,
        "token_in": [checkpoint.token_in],
        "blocks.0.norm_attn": block.attention_norm,
        "blocks.0.qkv_proj": block.qkv,
        "blocks.0.o_proj": [block.out],
        "blocks.0.norm_mlp": block.mlp_norm,
        "blocks.0.gate_up_proj": [block.gate, block.up],
        "blocks.0.down_proj": [block.down],
        "out_norm": checkpoint.query_norm,
        "lm_head_query_in": [checkpoint.query_out],
    }
    return _flatten(modules, prefix=WEAVER_PREFIX)


def _split_qkv(qkv: list[Matrix], config: LayerConfig, prefix: str) -> Parameters:
    """Return separate query, key and value projections, whether or not the checkpoint fused them."""
    queries_end = config.heads * config.head_dim
    keys_end = queries_end + config.kv_heads * config.head_dim
    parameters = {}
    for kind, fused in _weight_and_bias(qkv).items():
        parts = mx.split(fused, [queries_end, keys_end])
        for projection, part in zip(("q_proj", "k_proj", "v_proj"), parts, strict=True):
            parameters[f"{prefix}{projection}.{kind}"] = part
    return parameters


def _flatten(modules: dict[str, ModuleWeights], prefix: str = "") -> Parameters:
    parameters = {}
    for name, module in modules.items():
        for kind, array in _weight_and_bias(module).items():
            parameters[f"{prefix}{name}.{kind}"] = array
    return parameters


def _weight_and_bias(module: ModuleWeights) -> Parameters:
    """Return a module's `weight`, and its `bias` if it has one, in float32."""
    if isinstance(module, list):
        arrays = {"weight": mx.concatenate([_dense_weight(matrix) for matrix in module])}
        biases = [matrix.bias for matrix in module if matrix.bias is not None]
        if biases:
            arrays["bias"] = mx.concatenate(biases)
    elif isinstance(module, Norm):
        arrays = {"weight": module.weight}
        if module.bias is not None:
            arrays["bias"] = module.bias
    else:
        arrays = {"weight": module}
    return {kind: array.astype(mx.float32) for kind, array in arrays.items()}


def _dense_weight(matrix: Matrix) -> mx.array:
    if matrix.input_signs is None:
        return matrix.dense()
    # This matrix was stored with a Hadamard rotation. Applying it to the identity gives the weight without one.
    linear = Backend(precise=True).linear(matrix.with_arrays({"bias": None}))
    return linear(mx.eye(matrix.shape[1])).T
