"""Qwen3.5-9B and its uzu bundle at their real shapes, with random weights that need no download.

Only four of the target's layers have weights, and the head is the embedding. A pass goes through those layers again
and again. They are still several times as large as any GPU's cache, so it reads as much memory as a real pass does.
"""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from mlx_spec.drafters.dflash import DFlash, DFlashCheckpoint, DFlashConfig, LayerConfig, LayerWeights
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.drafters.draft_vocabulary import choose_vocabulary
from mlx_spec.drafters.weaver import BlockWeights, Weaver, WeaverCheckpoint, WeaverConfig
from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.workloads.base import NORM_EPS, normal, random_matrix
from mlx_spec.model import Model
from mlx_spec.targets.build import build_target
from mlx_spec.targets.native.decoder import NativeTarget

BITS = 4
GROUP_SIZE = 64
DISTINCT_LAYERS = 4  # three of Gated DeltaNet, and one of attention
BLOCK_SIZE = 16
ROPE_BASE = 1e7


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a target, of its DFlash and of its Weaver. DFlash reads one of every four layers of the target."""

    hidden: int = 4096
    intermediate: int = 12288
    vocabulary: int = 248320
    layers: int = 32
    heads: int = 16  # A DeltaNet has so many key heads, and twice as many value heads.
    kv_heads: int = 4
    head_dim: int = 256
    small_head_dim: int = 128  # that of DeltaNet, DFlash and Weaver
    draft_layers: int = 6
    draft_window: int = 4096  # of all of DFlash's layers but the last
    weaver_rank: int = 2048
    pool: int = 512


QWEN_9B = ModelSizes()


class RandomQwen:
    """Makes models of these sizes. They share the codes of the target's weights, as far as their backends allow."""

    def __init__(self, sizes: ModelSizes) -> None:
        self.sizes = sizes
        self._seeds = count(step=2)
        self._matrices: dict[str, Matrix] = {}

    def mlx_lm_model(self, dtype: mx.Dtype) -> nn.Module:
        """Return mlx-lm's model with the distinct layers."""
        sizes = self.sizes
        config = {
            "model_type": "qwen3_5",
            "hidden_size": sizes.hidden,
            "intermediate_size": sizes.intermediate,
            "vocab_size": sizes.vocabulary,
            "num_hidden_layers": DISTINCT_LAYERS,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "head_dim": sizes.head_dim,
            "linear_num_key_heads": sizes.heads,
            "linear_num_value_heads": 2 * sizes.heads,
            "linear_key_head_dim": sizes.small_head_dim,
            "linear_value_head_dim": sizes.small_head_dim,
            "tie_word_embeddings": True,
        }
        model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
        nn.quantize(model, GROUP_SIZE, BITS)  # Its result is lazy, and is replaced before it is computed.
        for name, module in model.named_modules():
            if "scales" in module:
                if name not in self._matrices:
                    self._matrices[name] = self._matrix(*Matrix.from_module(module).shape)
                module.update(self._matrices[name].arrays)
        model.set_dtype(dtype)
        mx.eval(model.parameters())
        return model.eval()

    def model(self, backend: Backend, has_drafter: bool) -> Model:
        """Return our model on `backend`. Its target has only the distinct layers, of which DFlash reads the first."""
        target = build_target(self.mlx_lm_model(backend.dtype), backend)
        assert isinstance(target, NativeTarget)
        drafter = self._drafter(target) if has_drafter else None
        return Model("random weights", Path(), self.sizes.vocabulary, None, target, trained_drafter=drafter)

    def _matrix(self, outputs: int, inputs: int) -> Matrix:
        return random_matrix(outputs, inputs, BITS, GROUP_SIZE, next(self._seeds))

    def _rotated(self, outputs: int, inputs: int, has_bias: bool = False) -> Matrix:
        signs = {"input_signs": mx.sign(normal(inputs)), "output_signs": mx.sign(normal(outputs))}
        return self._matrix(outputs, inputs).with_arrays(signs | {"bias": mx.zeros(outputs) if has_bias else None})

    def _gate_and_up(self, outputs: int, inputs: int, has_bias: bool = False) -> tuple[Matrix, Matrix]:
        both = self._rotated(2 * outputs, inputs, has_bias)
        return both.take(slice(outputs)), both.take(slice(outputs, None))

    def _drafter(self, target: NativeTarget) -> DFlashDrafter:
        backend = target.backend.for_drafter()
        dflash = DFlash(self._dflash(), backend, target.embedding, target.head)
        weaver = Weaver(self._weaver(), backend, target.embedding, target.head)
        return DFlashDrafter(backend, dflash, weaver, choose_vocabulary([], target, BITS))

    def _dflash(self) -> DFlashCheckpoint:
        sizes = self.sizes
        hidden = sizes.hidden
        head_dim = sizes.small_head_dim
        windowed = LayerConfig(2 * sizes.heads, 2 * sizes.kv_heads, head_dim, head_dim**-0.5, True, sizes.draft_window)
        full = LayerConfig(windowed.heads, windowed.kv_heads, head_dim, windowed.scale, causal=False, window=0)
        config = DFlashConfig(
            hidden,
            sizes.intermediate,
            sizes.vocabulary,
            target_layers=None,
            target_layer_ids=(0,) * (sizes.layers // DISTINCT_LAYERS),
            block_size=BLOCK_SIZE,
            mask_token=0,
            eps=NORM_EPS,
            rope=Rope.plain(head_dim, ROPE_BASE),
            layers=(*[windowed] * (sizes.draft_layers - 1), full),
        )
        query_size = full.heads * head_dim
        kv_size = 2 * full.kv_heads * head_dim
        context_kv = self._rotated(sizes.draft_layers * kv_size, hidden)
        layers = []
        for start in range(0, sizes.draft_layers * kv_size, kv_size):
            gate, up = self._gate_and_up(sizes.intermediate, hidden)
            weights = LayerWeights(
                attention_norm=mx.ones(hidden),
                qkv=[self._rotated(query_size + kv_size, hidden)],
                context_kv=[context_kv.take(slice(start, start + kv_size))],
                q_norm=mx.ones(head_dim),
                k_norm=mx.ones(head_dim),
                out=self._rotated(hidden, query_size),
                mlp_norm=mx.ones(hidden),
                gate=gate,
                up=up,
                down=self._rotated(hidden, sizes.intermediate),
            )
            layers.append(weights)
        fc = self._rotated(hidden, len(config.target_layer_ids) * hidden)
        return DFlashCheckpoint(config, fc, mx.ones(hidden), layers, mx.ones(hidden))

    def _weaver(self) -> WeaverCheckpoint:
        hidden = self.sizes.hidden
        rank = self.sizes.weaver_rank
        wide_norm, norm = (Norm(mx.ones(size), NORM_EPS, bias=mx.zeros(size)) for size in (hidden, rank))
        gate, up = self._gate_and_up(rank, rank, has_bias=True)
        block = BlockWeights(
            attention_norm=norm,
            qkv=[self._rotated(3 * rank, rank)],
            out=self._rotated(rank, rank),
            mlp_norm=norm,
            gate=gate,
            up=up,
            down=self._rotated(rank, rank, has_bias=True),
        )
        heads = rank // self.sizes.small_head_dim
        return WeaverCheckpoint(
            config=WeaverConfig(hidden, rank, heads, BLOCK_SIZE - 1, self.sizes.pool, ROPE_BASE),
            state_norm=wide_norm,
            state_in=self._rotated(rank, hidden, has_bias=True),
            token_norm=wide_norm,
            token_in=self._rotated(rank, hidden, has_bias=True),
            positions=None,
            blocks=[block],
            query_norm=norm,
            query_out=self._rotated(hidden, rank),
        )
