"""The work on which each kernel is compared with its twin and raced against it.

Each trial is a chain of dependent calls, over weights too large for the caches. Independent calls would overlap,
and a reused matrix would be read from a cache: both flatter a kernel that slows the model down.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import Layout
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.sampling import Sampling, log_softmax

Trial = Callable[[], list[mx.array]]

PARENTS = [-1, 0, 1, 2, 3, 4, 5, 4, 2, 8, 1, 10, 11, 0, 13, 0]


@dataclass(frozen=True)
class Sizes:
    """Those of Qwen3.5-9B."""

    hidden: int = 4096
    vocabulary: int = 248320
    pool: int = 512
    context: int = 1000
    key_heads: int = 4
    head_dim: int = 256
    links: int = 4  # of the chain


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


def _matrix(outputs: int, inputs: int, seed: int) -> Matrix:
    halves = mx.random.randint(0, 2**16, (outputs, inputs // 4), mx.uint16, key=mx.random.key(seed))
    scales = (1 + 0.1 * _normal(outputs, inputs // 64, seed=seed)) * 0.2 / inputs**0.5
    return Matrix(halves.view(mx.uint32), None, scales, -7.5 * scales, 4, 64)


def _matmul(rows: int, backend: Backend, sizes: Sizes) -> Trial:
    def mlp(seed: int) -> Callable[[mx.array], mx.array]:
        hidden, inner = sizes.hidden, 3 * sizes.hidden
        gate_up = backend.gated_linear(_matrix(inner, hidden, 3 * seed), _matrix(inner, hidden, 3 * seed + 1))
        down = backend.linear(_matrix(hidden, inner, 3 * seed + 2))
        return lambda x: down(gate_up(x), None, x) - x

    return _chain([mlp(seed) for seed in range(sizes.links)], _normal(rows, sizes.hidden).astype(backend.dtype))


def _rotate(backend: Backend, sizes: Sizes) -> Trial:
    size = sizes.hidden // 2  # a Weaver's width
    signs = {
        "input_signs": mx.sign(_normal(size)),
        "output_signs": mx.sign(_normal(size, seed=1)),
        "bias": _normal(size),
    }
    gate, up, down = (_matrix(size, size, seed).with_arrays(signs) for seed in range(3))
    gate_up, last = backend.gated_linear(gate, up), backend.linear(down)
    norm = backend.norm(1 + 0.1 * _normal(size), 1e-6, 0.1 * _normal(size, seed=2))
    return _chain([lambda x: last(gate_up(x, norm), None, x)] * sizes.links, _normal(1, size).astype(backend.dtype))


def _attention(backend: Backend, sizes: Sizes) -> Trial:
    dim, kv_heads = sizes.head_dim, sizes.key_heads
    norm = backend.norm(1 + 0.1 * _normal(dim), 1e-6)
    attention = backend.attention(
        AttentionSpec(4 * kv_heads, kv_heads, dim, dim**-0.5, Rope.plain(dim // 4, 1e7), (norm, norm), gated=True)
    )

    def link(seed: int) -> Callable[[mx.array], mx.array]:
        store = attention.new_store()
        store.restore(*(_normal(kv_heads, sizes.context, dim, seed=2 * seed + i) for i in range(2)))
        return lambda x: attention(x, [store], [Layout.tree(sizes.context, PARENTS)])

    x = _normal(len(PARENTS), 10 * kv_heads * dim).astype(backend.dtype)
    return _chain([link(seed) for seed in range(sizes.links)], x)


def _delta_net(backend: Backend, sizes: Sizes) -> Trial:
    heads, dim = 4 * sizes.key_heads, sizes.head_dim // 2
    constants = _normal(4, 4 * heads * dim), _normal(2 * heads) - 2, _normal(2 * heads, seed=1)
    spec = DeltaSpec(heads, 2 * heads, dim, dim, *constants, backend.norm(1 + 0.1 * _normal(dim), 1e-6))
    net, start = backend.delta_net(spec), (_normal(3, spec.channels), 0.1 * _normal(2 * heads, dim, dim))

    def link(x: mx.array) -> mx.array:
        state = net.new_state()
        state.restore(*start)
        outputs = net(x, state, Layout.tree(0, PARENTS))
        state.commit([0, 1, 10, 11])
        return mx.concatenate([part.astype(mx.float32).flatten() for part in (outputs, *state.export())])

    return _chain(
        [link] * sizes.links, _normal(len(PARENTS), spec.channels + 2 * heads * (dim + 2)).astype(backend.dtype)
    )


def _top_k(backend: Backend, sizes: Sizes) -> Trial:
    def link(x: mx.array) -> mx.array:
        ids, logprobs = backend.top_k(x, sizes.pool)
        return mx.stack([logprobs, mx.take_along_axis(x, ids, axis=1)])  # not the ids, which may differ at a tie

    return _chain([link] * sizes.links, _normal(7, sizes.vocabulary).astype(backend.dtype))


def _sample(backend: Backend, sizes: Sizes) -> Trial:
    kinds = [Sampling(0.7, top_p=0.9, top_k=20, min_p=0.01), Sampling(1.0)]
    links = [partial(backend.sample, sampling=kind, keys=kind.keys(range(8))) for kind in kinds]
    return _chain(list(links), (4 * _normal(8, sizes.vocabulary)).astype(backend.dtype))


def _gumbel(backend: Backend, sizes: Sizes) -> Trial:
    link = partial(backend.gumbel, keys=Sampling().keys(range(7)))
    return _chain([link] * sizes.links, mx.arange(7 * sizes.pool).reshape(7, -1))


def _rescore(backend: Backend, sizes: Sizes) -> Trial:
    vectors = (_normal(sizes.links, sizes.pool, sizes.hidden) / sizes.hidden**0.5).astype(backend.dtype)
    pools = {"vectors": vectors, "logits": _normal(sizes.links, sizes.pool)}
    links = [partial(backend.rescore, **pools, depths=mx.array([depth, 0])) for depth in range(sizes.links)]
    return _chain(list(links), _normal(2, sizes.hidden).astype(backend.dtype))


def _frontier(backend: Backend, sizes: Sizes) -> Trial:
    ids, logprobs = mx.arange(7 * sizes.pool).reshape(7, -1), log_softmax(3 * _normal(7, sizes.pool))

    def run() -> list[mx.array]:
        frontier = backend.frontier(0, ids, 4, 13)
        waves: list[mx.array] = []
        for _ in range(6):
            frontier.grow(logprobs[frontier.wave.depths] * (1 + 0.01 * frontier.wave.tokens[:, None] % 0.7), 2)
            waves += frontier.wave
        return [part.astype(mx.int32) for part in waves]

    return run


TRIALS: dict[str, Callable[[Backend, Sizes], Trial]] = {
    "attention": _attention,
    "delta_net": _delta_net,
    "frontier": _frontier,
    "gumbel": _gumbel,
    **{f"matmul_{rows}": partial(_matmul, rows) for rows in (4, 8, 16)},
    "rescore": _rescore,
    "rotate": _rotate,
    "sample": _sample,
    "top_k": _top_k,
}
