"""The work on which each kernel is compared with its twin and raced against it.

Each trial is a chain of dependent calls, over weights too large for the caches. Independent calls would overlap,
and a reused matrix would be read from a cache: both flatter a kernel that slows the model down.
A trial's keywords are the shape of the case that is on trial.
"""

from collections.abc import Callable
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

Trial = Callable[[], list[mx.array]]

# Its first nodes are the tree of a trial. Three nodes are enough for a branch.
PARENTS = [-1, 0, 0, 1, 3, 4, 5, 4, 3, 8, 1, 10, 11, 2, 13, 0, *range(6, 54)]


@dataclass(frozen=True)
class Limits:
    """Bounds on the time and the memory that a trial takes."""

    links: int = 4  # of the chain
    weights: int = 2**27  # in one matrix. A matmul's time grows in proportion beyond that, so outputs are left out.
    context: int = 8192
    vocabulary: int = 2**18


def _normal(*shape: int, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


def _chain(links: list[Callable[[mx.array], mx.array]], x: mx.array) -> Trial:
    """Every link gets `x`, but only once the link before it is done."""
    mx.eval(x)

    def run() -> list[mx.array]:
        outputs = [links[0](x)]
        for link in links[1:]:
            outputs.append(link(x + (0 * outputs[-1].flatten()[0]).astype(x.dtype)))
        return outputs

    return run


def _matrix(outputs: int, inputs: int, group_size: int, seed: int) -> Matrix:
    halves = mx.random.randint(0, 2**16, (outputs, inputs // 4), mx.uint16, key=mx.random.key(seed))
    scales = (1 + 0.1 * _normal(outputs, inputs // group_size, seed=seed)) * 0.2 / inputs**0.5
    return Matrix(halves.view(mx.uint32), None, scales, -7.5 * scales, 4, group_size)


def _matmul(
    backend: Backend, limits: Limits, rows: int, outputs: int, inputs: int, group_size: int, gated: bool
) -> Trial:
    outputs = min(outputs, max(64, limits.weights // inputs))

    def link(seed: int) -> Linear:
        if gated:
            return backend.gated_linear(*(_matrix(outputs // 2, inputs, group_size, 2 * seed + i) for i in range(2)))
        return backend.linear(_matrix(outputs, inputs, group_size, seed))

    return _chain([link(seed) for seed in range(limits.links)], _normal(rows, inputs).astype(backend.dtype))


def _rotate(backend: Backend, limits: Limits, rows: int, inputs: int, outputs: int, gated: bool) -> Trial:
    def repeat_inputs(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        """It takes the place of the matmul, whose time would drown that of the rotations."""
        return mx.tile(x, (1, -(-outputs // inputs)))[:, :outputs]

    signs = {"input_signs": mx.sign(_normal(inputs)), "output_signs": mx.sign(_normal(outputs, seed=1))}
    matrix = Matrix(mx.zeros((outputs, 0)), _normal(outputs)).with_arrays(signs)
    layer = backend.with_rotations(repeat_inputs, matrix, gated)
    norm = backend.norm(1 + 0.1 * _normal(inputs), 1e-6, 0.1 * _normal(inputs, seed=2))
    return _chain([lambda x: layer(x, norm)] * limits.links, _normal(rows, inputs).astype(backend.dtype))


def _attention(
    backend: Backend,
    limits: Limits,
    rows: int,
    context: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rope_dims: int,
    window: int,
    normed: bool,
    gated: bool,
) -> Trial:
    context = min(context, limits.context)
    norm = backend.norm(1 + 0.1 * _normal(head_dim), 1e-6)
    rope = Rope.plain(rope_dims, 1e7) if rope_dims else None
    norms = (norm, norm) if normed else None
    attention = backend.attention(AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope, norms, window, gated))
    queries = 2 * heads if gated else heads
    x = _normal(rows, (queries + 2 * kv_heads) * head_dim).astype(backend.dtype)

    def link(seed: int) -> Callable[[mx.array], mx.array]:
        store = attention.make_cache()
        store.restore(*(_normal(kv_heads, context, head_dim, seed=2 * seed + i) for i in range(2)))
        layout = TreeLayout.tree(context, PARENTS[:rows])
        if rows == 1:  # the kernel gets a single row only as the child of one that is still pending
            mx.eval(attention(-x, [store], [layout]))
            layout = TreeLayout(context, mx.array([1]), mx.array([[True, True]]))
        mx.eval(store.buffers)
        return lambda x: attention(x, [store], [layout])

    return _chain([link(seed) for seed in range(limits.links)], x)


def _delta_net(
    backend: Backend,
    limits: Limits,
    rows: int,
    chain: bool,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int,
) -> Trial:
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    constants = _normal(taps, channels), _normal(value_heads) - 2, _normal(value_heads, seed=1)
    norm = backend.norm(1 + 0.1 * _normal(value_dim), 1e-6)
    net = backend.delta_net(DeltaSpec(key_heads, value_heads, key_dim, value_dim, *constants, norm))
    start = _normal(taps - 1, channels), 0.1 * _normal(value_heads, value_dim, key_dim)
    layout = TreeLayout.chain(0, rows) if chain else TreeLayout.tree(0, PARENTS[:rows])
    path = list(range(rows)) if chain else [node for node in (0, 1, 10, 11) if node < rows]

    def link(x: mx.array) -> mx.array:
        state = net.new_state()
        state.restore(*start)
        outputs = net(x, state, layout)
        state.commit(path)
        return mx.concatenate([part.astype(mx.float32).flatten() for part in (outputs, *state.export())])

    # The rows have a part in common, as real ones do. Independent keys would hardly act on each other.
    width = channels + value_heads * (value_dim + 2)
    x = 0.5 * _normal(rows, width) + _normal(1, width, seed=1)
    return _chain([link] * limits.links, x.astype(backend.dtype))


def _top_k(backend: Backend, limits: Limits, rows: int, size: int, k: int) -> Trial:
    size = min(size, limits.vocabulary)

    def link(x: mx.array) -> mx.array:
        ids, logprobs = backend.top_k(x, min(k, size))
        return mx.stack([logprobs, mx.take_along_axis(x, ids, axis=1)])  # not the ids, which may differ at a tie

    return _chain([link] * limits.links, _normal(rows, size).astype(backend.dtype))


def _sample(backend: Backend, limits: Limits, rows: int, size: int) -> Trial:
    kinds = [SamplingParams(0.7, top_p=0.9, top_k=20, min_p=0.01), SamplingParams(1.0)]
    links = [partial(backend.sample, sampling=kind, keys=kind.keys(range(rows))) for kind in kinds]
    return _chain(list(links), (4 * _normal(rows, min(size, limits.vocabulary))).astype(backend.dtype))


def _gumbel(backend: Backend, limits: Limits, pool: int) -> Trial:
    link = partial(backend.gumbel, keys=SamplingParams().keys(range(7)))
    return _chain([link] * limits.links, mx.arange(7 * pool).reshape(7, -1))


def _rescore(backend: Backend, limits: Limits, rows: int, pool: int, size: int) -> Trial:
    vectors = (_normal(limits.links, pool, size) / size**0.5).astype(backend.dtype)
    pools = {"vectors": vectors, "logits": _normal(limits.links, pool)}
    depths = [(first + mx.arange(rows)) % limits.links for first in range(limits.links)]
    links = [partial(backend.rescore, **pools, depths=own) for own in depths]
    return _chain(list(links), _normal(rows, size).astype(backend.dtype))


def _frontier(backend: Backend, limits: Limits, pool: int) -> Trial:
    ids = mx.arange(7 * pool).reshape(7, -1)
    logprobs = log_softmax(3 * _normal(7, pool))
    children = min(4, pool)
    width = min(2, pool)

    def run() -> list[mx.array]:
        frontier = backend.frontier(0, ids, children, 13)
        waves: list[mx.array] = []
        for _ in range(6):
            frontier.grow(logprobs[frontier.step.depths] * (1 + 0.01 * frontier.step.tokens[:, None] % 0.7), width)
            waves += frontier.step
        return [part.astype(mx.int32) for part in waves]

    return run


TRIALS: dict[str, Callable[..., Trial]] = {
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
