"""The workloads on which each kernel is checked and timed against its reference implementation.

A workload imitates consecutive layers of a model: each call waits for the one before it, and the weights are too
large for the GPU's caches. Independent calls would overlap, and a reused matrix would be read from a cache. Either
would flatter a kernel that slows a real model down.

Each function in `WORKLOADS` takes a backend, the limits, and then the shape of a `KernelCase` as keywords. The names
of those keywords are keys of the stored results, so they must not change.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.sampling import SamplingParams, log_softmax

Workload = Callable[[], list[mx.array]]  # builds the lazy outputs anew at each call
LayerFunction = Callable[[mx.array], mx.array]

# A workload's tree is the first nodes of this one. Three nodes already have a branch.
TREE_PARENTS = [-1, 0, 0, 1, 3, 4, 5, 4, 3, 8, 1, 10, 11, 2, 13, 0, *range(6, 54)]
ACCEPTED_PATH = (0, 1, 10, 11)  # through that tree
DRAFT_DEPTH = 7
NORM_EPS = 1e-6
MIN_MATRIX_OUTPUTS = 64


@dataclass(frozen=True)
class WorkloadLimits:
    """Bounds on the time and the memory that a workload takes."""

    layers: int = 4  # calls in a row
    # A larger matrix is cut to fewer outputs. Beyond this size a matmul's time simply grows in proportion.
    matrix_weights: int = 2**27
    context: int = 8192
    vocabulary: int = 2**18


DEFAULT_LIMITS = WorkloadLimits()


def _normal(*shape: int, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


def _one_after_another(layers: Sequence[LayerFunction], x: mx.array) -> Workload:
    """Return a workload that calls every layer on `x`, each only after the layer before it has finished."""
    mx.eval(x)

    def run() -> list[mx.array]:
        outputs = [layers[0](x)]
        for layer in layers[1:]:
            # Adding this zero changes no value, but makes the input depend on the previous output.
            zero = (0 * outputs[-1].flatten()[0]).astype(x.dtype)
            outputs.append(layer(x + zero))
        return outputs

    return run


def _random_matrix(outputs: int, inputs: int, group_size: int, seed: int) -> Matrix:
    """Return a 4-bit matrix with random codes, centered on zero and scaled so that its outputs are about 1."""
    half_words = mx.random.randint(0, 2**16, (outputs, inputs // 4), mx.uint16, key=mx.random.key(seed))
    scales = (1 + 0.1 * _normal(outputs, inputs // group_size, seed=seed)) * 0.2 / inputs**0.5
    return Matrix(half_words.view(mx.uint32), scales=scales, biases=-7.5 * scales, bits=4, group_size=group_size)


def _matmul(
    backend: Backend, limits: WorkloadLimits, rows: int, outputs: int, inputs: int, group_size: int, gated: bool
) -> Workload:
    outputs = min(outputs, max(MIN_MATRIX_OUTPUTS, limits.matrix_weights // inputs))

    def make_layer(seed: int) -> Linear:
        if not gated:
            return backend.linear(_random_matrix(outputs, inputs, group_size, seed))
        gate = _random_matrix(outputs // 2, inputs, group_size, seed=2 * seed)
        up = _random_matrix(outputs // 2, inputs, group_size, seed=2 * seed + 1)
        return backend.gated_linear(gate, up)

    layers = [make_layer(seed) for seed in range(limits.layers)]
    return _one_after_another(layers, _normal(rows, inputs).astype(backend.dtype))


def _rotate(backend: Backend, limits: WorkloadLimits, rows: int, inputs: int, outputs: int, gated: bool) -> Workload:
    def repeat_inputs(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """Take the place of the matmul, whose time would hide that of the rotations."""
        return mx.tile(x, (1, math.ceil(outputs / inputs)))[:, :outputs]

    signs = {"input_signs": mx.sign(_normal(inputs)), "output_signs": mx.sign(_normal(outputs, seed=1))}
    matrix = Matrix(mx.zeros((outputs, 0)), bias=_normal(outputs)).with_arrays(signs)
    layer = backend.with_rotations(repeat_inputs, matrix, gated)
    norm = backend.norm(1 + 0.1 * _normal(inputs), NORM_EPS, bias=0.1 * _normal(inputs, seed=2))
    return _one_after_another([lambda x: layer(x, norm)] * limits.layers, _normal(rows, inputs).astype(backend.dtype))


def _attention(
    backend: Backend,
    limits: WorkloadLimits,
    rows: int,
    context: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rope_dims: int,
    window: int,
    normed: bool,
    gated: bool,
) -> Workload:
    context = min(context, limits.context)
    norm = backend.norm(1 + 0.1 * _normal(head_dim), NORM_EPS)
    rope = Rope.plain(rope_dims, base=1e7) if rope_dims else None
    norms = (norm, norm) if normed else None
    attention = backend.attention(AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope, norms, window, gated))
    query_heads = 2 * heads if gated else heads  # each head's gate is as wide as its query
    qkv = _normal(rows, (query_heads + 2 * kv_heads) * head_dim).astype(backend.dtype)

    def make_layer(seed: int) -> LayerFunction:
        cache = attention.make_cache()
        cache.restore(
            _normal(kv_heads, context, head_dim, seed=2 * seed), _normal(kv_heads, context, head_dim, seed=2 * seed + 1)
        )
        layout = TreeLayout.tree(context, TREE_PARENTS[:rows])
        if rows == 1:  # the kernel gets a single row only as the child of a row that is still pending
            mx.eval(attention(-qkv, [cache], [layout]))
            layout = TreeLayout(context, depths=mx.array([1]), mask=mx.array([[True, True]]))
        mx.eval(cache.buffers)
        return lambda x: attention(x, [cache], [layout])

    return _one_after_another([make_layer(seed) for seed in range(limits.layers)], qkv)


def _delta_net(
    backend: Backend,
    limits: WorkloadLimits,
    rows: int,
    chain: bool,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int,
) -> Workload:
    conv_width = taps  # `taps` is its key in the stored results
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    conv = _normal(conv_width, channels)
    a_log = _normal(value_heads) - 2
    dt_bias = _normal(value_heads, seed=1)
    norm = backend.norm(1 + 0.1 * _normal(value_dim), NORM_EPS)
    delta_net = backend.delta_net(DeltaSpec(key_heads, value_heads, key_dim, value_dim, conv, a_log, dt_bias, norm))
    window = _normal(conv_width - 1, channels)
    matrices = 0.1 * _normal(value_heads, value_dim, key_dim)
    if chain:
        layout = TreeLayout.chain(0, rows)
        path = list(range(rows))
    else:
        layout = TreeLayout.tree(0, TREE_PARENTS[:rows])
        path = [node for node in ACCEPTED_PATH if node < rows]

    def layer(x: mx.array) -> mx.array:
        state = delta_net.new_state()
        state.restore(window, matrices)
        outputs = delta_net(x, state, layout)
        state.commit(path)
        return mx.concatenate([array.astype(mx.float32).flatten() for array in (outputs, *state.export())])

    # The rows have a component in common, as real ones do. Independent keys would hardly act on each other.
    input_size = channels + value_heads * (value_dim + 2)
    x = 0.5 * _normal(rows, input_size) + _normal(1, input_size, seed=1)
    return _one_after_another([layer] * limits.layers, x.astype(backend.dtype))


def _top_k(backend: Backend, limits: WorkloadLimits, rows: int, size: int, k: int) -> Workload:
    size = min(size, limits.vocabulary)

    def layer(logits: mx.array) -> mx.array:
        ids, logprobs = backend.top_k(logits, min(k, size))
        # The ids may differ at a tie, so the logits at those ids are compared.
        return mx.stack([logprobs, mx.take_along_axis(logits, ids, axis=1)])

    return _one_after_another([layer] * limits.layers, _normal(rows, size).astype(backend.dtype))


def _sample(backend: Backend, limits: WorkloadLimits, rows: int, size: int) -> Workload:
    settings = [SamplingParams(temperature=0.7, top_p=0.9, top_k=20, min_p=0.01), SamplingParams(temperature=1.0)]
    layers = [partial(backend.sample, sampling=sampling, keys=sampling.keys(range(rows))) for sampling in settings]
    logits = 4 * _normal(rows, min(size, limits.vocabulary))
    return _one_after_another(layers, logits.astype(backend.dtype))


def _gumbel(backend: Backend, limits: WorkloadLimits, pool: int) -> Workload:
    layer = partial(backend.gumbel, keys=SamplingParams().keys(range(DRAFT_DEPTH)))
    tokens = mx.arange(DRAFT_DEPTH * pool).reshape(DRAFT_DEPTH, -1)
    return _one_after_another([layer] * limits.layers, tokens)


def _rescore(backend: Backend, limits: WorkloadLimits, rows: int, pool: int, size: int) -> Workload:
    depth = limits.layers
    vectors = (_normal(depth, pool, size) / size**0.5).astype(backend.dtype)
    logits = _normal(depth, pool)
    layers = []
    for first_depth in range(depth):
        depths = (first_depth + mx.arange(rows)) % depth
        layers.append(partial(backend.rescore, vectors=vectors, logits=logits, depths=depths))
    return _one_after_another(layers, _normal(rows, size).astype(backend.dtype))


def _frontier(backend: Backend, limits: WorkloadLimits, pool: int) -> Workload:
    pool_ids = mx.arange(DRAFT_DEPTH * pool).reshape(DRAFT_DEPTH, -1)
    logprobs = log_softmax(3 * _normal(DRAFT_DEPTH, pool))
    children = min(4, pool)
    width = min(2, pool)
    steps = DRAFT_DEPTH - 1
    capacity = 1 + 2 * steps

    def run() -> list[mx.array]:
        frontier = backend.frontier(root=0, pool_ids=pool_ids, children=children, capacity=capacity)
        outputs: list[mx.array] = []
        for _ in range(steps):
            # The factor depends on the token, so that two nodes of one depth give their children different scores.
            factor = 1 + 0.01 * frontier.step.tokens[:, None] % 0.7
            frontier.grow(logprobs[frontier.step.depths] * factor, width)
            outputs.extend(frontier.step)
        return [array.astype(mx.int32) for array in outputs]

    return run


# The keys are the kernels' names, as in the stored results and in `mlx-spec doctor --disable`.
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "attention": _attention,
    "delta_net": _delta_net,
    "frontier": _frontier,
    "gumbel": _gumbel,
    "matmul_4": _matmul,
    "matmul_8": _matmul,
    "matmul_16": _matmul,
    "rescore": _rescore,
    "rotate": _rotate,
    "sample": _sample,
    "top_k": _top_k,
}
