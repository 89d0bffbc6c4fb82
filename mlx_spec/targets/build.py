"""Turns a loaded mlx-lm model into a target.

The model runs natively if its family is in the table of `native/families/`, and our layers pass a self-test against
mlx-lm's. Any other model is wrapped.
"""

import logging
from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.base import create_causal_mask

from mlx_spec.engine.protocols import Target
from mlx_spec.errors import MlxSpecError, NaNError
from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.stream import give_way
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.families import Family, family_of
from mlx_spec.targets.native.float16 import Float16Target, ReadAgain
from mlx_spec.targets.native.from_mlx_lm import NotNative, read_layers, read_matrices, read_matrix, read_norm
from mlx_spec.targets.native.layers import DecoderLayer, SelfAttention
from mlx_spec.targets.wrapped.detect import wrap

logger = logging.getLogger(__name__)

# The self-test's largest allowed error, as a share of the largest change that the layer makes to its input.
# It is this loose because some GPUs multiply float32 with only ten bits of mantissa.
TOLERANCE = 0.01
# A layer that fails is tested on a second input, in case two experts were almost tied on the first.
SELF_TEST_SEEDS = (0, 1)


def build_target(model: nn.Module, backend: Backend, read_again: ReadAgain | None = None) -> Target:
    """Return a native target for an mlx-lm model if possible, and otherwise a wrapped one.

    Args:
        model: A model as mlx-lm loads it, whose weights may still be lazy. The caller must not use it afterwards:
            its weights move to the backend layer by layer, so that they are never held twice.
        backend: The backend to run on. The target may get a variant of it that suits the model's layers.
        read_again: Loads the same model once more. Only with it may the layers run in float16, as float16.py explains.
    """
    family = None
    try:
        family = family_of(model)
        text_model = family.language_model(model)
        specs = [family.read_spec(layer, backend) for layer in text_model.model.layers]
        backend = backend.for_target([*read_matrices(text_model), *specs])
        if family.is_in_mlx_lm:
            _self_test(family, text_model.model.layers, specs, backend.for_check())
    except NotNative as reason:
        if family is not None and not family.is_in_mlx_lm:
            raise MlxSpecError(f"This model cannot run, because {reason}. Use another build of it.") from None
        if backend.exact:
            raise MlxSpecError(
                f"The exact mode needs our own layers, and this model runs on mlx-lm's: {reason}. Leave out `exact`."
            ) from None
        logger.debug(f"This model runs on mlx-lm's own layers: {reason}.")
        return wrap(model, backend.for_wrapped_target())
    return _build_native_target(family, text_model, backend, read_again if family.tries_float16 else None)


def _build_native_target(
    family: Family, text_model: nn.Module, backend: Backend, read_again: ReadAgain | None
) -> NativeTarget:
    """Move the weights to the backend. Each module is popped and never named, so it is freed once it is packed."""
    body = text_model.model
    give_way()
    embedding = backend.embedding_table(read_matrix(body.pop("embed_tokens")))
    give_way()
    if text_model.get("lm_head") is None:
        head = embedding
    else:
        head = backend.embedding_table(read_matrix(text_model.pop("lm_head")))
    mx.clear_cache()

    float16_backend = None if read_again is None else backend.in_float16()
    layers = read_layers(family.read_layer, body.layers, float16_backend or backend, "Reading the weights")
    norm = read_norm(body.norm, backend) if "norm" in body else None
    parts = (embedding, layers, norm, head, text_model.args.vocab_size)
    if float16_backend is None or read_again is None:
        return family.complete(NativeTarget(backend, *parts), text_model)
    return Float16Target(float16_backend, *parts, bfloat16_backend=backend, read_again=read_again)


def _self_test(
    family: Family, mlx_lm_layers: Sequence[nn.Module], specs: Sequence[AttentionSpec | DeltaSpec], backend: Backend
) -> None:
    """Raise `NotNative` unless our version of the first layer of each kind matches mlx-lm's."""
    first_of_each_kind: dict[object, nn.Module] = {}
    for layer, spec in zip(mlx_lm_layers, specs, strict=True):
        if isinstance(spec, AttentionSpec) and spec.shares_cache:
            continue  # It cannot run alone.
        submodules = tuple((name, type(module)) for name, module in layer.named_modules())
        window = spec.window if isinstance(spec, AttentionSpec) else 0
        first_of_each_kind.setdefault((submodules, window), layer)  # Layers with the same key run the same code.
    for layer in first_of_each_kind.values():
        if not any(_layer_matches_mlx_lm(family.read_layer(layer, backend), layer, seed) for seed in SELF_TEST_SEEDS):
            if any(mx.isnan(weights).any() for _, weights in tree_flatten(layer.parameters())):
                raise NaNError
            logger.warning("Our layers failed their check against mlx-lm's, so this model runs on mlx-lm's layers.")
            raise NotNative("the self-test failed")


def _layer_matches_mlx_lm(layer: DecoderLayer, mlx_lm_layer: nn.Module, seed: int) -> bool:
    """Return whether our version of a layer gives mlx-lm's outputs on four random rows.

    Our layer verifies a tree in which row 0 has the children 1 and 2, commits rows 0 and 2, and goes on with row 3.
    mlx-lm's layer runs each of the two paths from the start.
    """
    hidden_size = mlx_lm_layer.input_layernorm.weight.size
    x = mx.random.normal((4, hidden_size), key=mx.random.key(seed))

    state = layer.mixer.new_state()
    tree_outputs = layer(x[:3], [state], [TreeLayout.tree(start=0, parents=[-1, 0, 0])])
    state.commit([0, 2])
    next_output = layer(x[3:], [state], [TreeLayout.chain(start=2, rows=1)])
    actual = mx.concatenate([tree_outputs, next_output])

    def run_mlx_lm(path: list[int]) -> mx.array:
        mask = None
        if isinstance(layer.mixer, SelfAttention):
            mask = create_causal_mask(len(path), window_size=layer.mixer.spec.window or None)
        output = mlx_lm_layer(x[mx.array([path])], mask)
        return output[0][0] if isinstance(output, tuple) else output[0]  # Gemma 4 also returns its keys and values.

    stored = mlx_lm_layer.parameters()
    mlx_lm_layer.set_dtype(mx.float32)  # Some layers would round what they derive from a weight, such as `1 + weight`.
    expected = mx.concatenate([run_mlx_lm([0, 1]), run_mlx_lm([0, 2, 3])[1:]])
    mlx_lm_layer.update(stored)
    largest_error = mx.abs(actual - expected).max()
    largest_change = mx.abs(expected - x).max()
    return bool(largest_error <= TOLERANCE * largest_change)
