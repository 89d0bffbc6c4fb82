"""Caches that are quantized, that slide, or that have rows evicted from them."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.kv_cache import DROP_INTERVAL, RowQuantization
from mlx_spec.kernels.layout import TreeLayout
from tests.kernels.test_attention import after_context, inputs
from tests.support.arrays import normal
from tests.support.models import assert_close, assert_same_bits
from tests.support.trees import parent_lists, path_to

WITHOUT_ROPE = AttentionSpec(6, 2, 128, 0.1)  # All backends then quantize the very same numbers.
FORMATS = [RowQuantization(32, 8), RowQuantization(64, 4), RowQuantization(128, 4), RowQuantization(32, 2)]
each_format = pytest.mark.parametrize("quantization", FORMATS, ids=str)


def leaves(rows):
    return [np.array(array) for _, array in tree_flatten(rows)]


def assert_same_rows(actual, expected):
    for one, other in zip(leaves(actual), leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other)


@each_format
def test_the_cpu_quantizes_as_mlx_does(cpu, quantization):
    plain = normal(40, 512)
    kv = mx.concatenate([plain, 1e-9 * plain, 5 + plain, -1e6 * mx.abs(plain), mx.zeros((1, 512)), mx.ones((1, 512))])
    attention = cpu.attention(WITHOUT_ROPE)
    cache = attention.make_cache(quantization)
    attention.append(kv, cache, TreeLayout.chain(0, len(kv)))
    keys, values = mx.split(kv.reshape(-1, 4, 128).swapaxes(0, 1), 2)
    assert_same_rows(cache.export(), [mx.quantize(rows, *quantization, stream=mx.cpu) for rows in (keys, values)])


@each_format
@given(parents=parent_lists(30), length=st.integers(0, 70), data=st.data())
def test_a_tree_on_a_quantized_cache_matches_plain_decoding_and_the_reference(cpu, quantization, parents, length, data):
    x = inputs(WITHOUT_ROPE, len(parents))
    path = path_to(parents, data.draw(st.integers(0, len(parents) - 1)))
    attention, cache = after_context(cpu, WITHOUT_ROPE, length, quantization)
    reference, reference_cache = after_context(Backend(), WITHOUT_ROPE, length, quantization)
    stepwise = cache.fork()
    tree = attention(x, [cache], [TreeLayout.tree(length, parents)])
    assert_close(tree, reference(x, [reference_cache], [TreeLayout.tree(length, parents)]), 1e-4)
    cache.commit(path)
    reference_cache.commit(path)
    for node in path:
        assert_same_bits(attention(x[node][None], [stepwise], [TreeLayout.chain(stepwise.offset, 1)])[0], tree[node])
        stepwise.commit([0])
    assert_same_rows(cache.export(), stepwise.export())
    assert_same_rows(cache.export(), reference_cache.export())


def test_one_pass_takes_caches_of_different_formats(backend):
    x = inputs(WITHOUT_ROPE, 70)  # For so many rows, the reference implementation dequantizes the cache first.
    layout = TreeLayout.chain(9, 70)
    formats = [None, *FORMATS]
    attention = backend.as_precise().attention(WITHOUT_ROPE)
    caches = [after_context(backend.as_precise(), WITHOUT_ROPE, 9, each)[1] for each in formats]
    together = attention(mx.concatenate([x] * len(formats)), caches, [layout] * len(formats))
    for output, quantization in zip(mx.split(together, len(formats)), formats, strict=True):
        reference, cache = after_context(Backend(), WITHOUT_ROPE, 9, quantization)
        assert_close(output[:8], reference(x[:8], [cache], [TreeLayout.chain(9, 8)]), 1e-4)


def windowed_attention(x, spec, size, sinks):
    """Return the attention of all rows of `x` at once, under an explicit mask."""
    queries, keys, values = mx.split(x.reshape(1, len(x), -1, spec.head_dim).swapaxes(1, 2), [2, 3], axis=1)
    rows = np.arange(len(x))
    mask = (rows <= rows[:, None]) & ((rows[:, None] - rows < size) | (rows < sinks))
    rotated = [spec.rope.rotate(heads, 0) for heads in (queries, keys)]
    output = mx.fast.scaled_dot_product_attention(*rotated, values, scale=spec.scale, mask=mx.array(mask))
    return output[0].swapaxes(0, 1).reshape(len(x), -1)


@given(
    size=st.sampled_from([1, 5, 130]),
    sinks=st.sampled_from([0, 4]),
    chunks=st.lists(st.sampled_from([1, 2, 9, 60, 127, 200]), min_size=3, max_size=8),
)
def test_a_window_holds_little_more_than_its_size_however_its_rows_arrive(backend, size, sinks, chunks):
    spec = AttentionSpec(2, 1, 32, 0.2, Rope.plain(32, 100), window=0 if sinks else size)
    attention = backend.as_precise().attention(spec)
    x = inputs(spec, sum(chunks))

    def run(chunk_sizes):
        cache = attention.make_cache()
        cache.limit_to(size + sinks)
        outputs = []
        for rows in chunk_sizes:
            chunk = x[cache.offset : cache.offset + rows]
            parents = range(-1, rows - 1)
            path = range(rows)
            if 1 < rows < 64:  # A rejected node comes between the root and its accepted child.
                chunk = mx.concatenate([chunk[:1], -chunk[:1], chunk[1:]])
                parents = [-1, 0, 0, *range(2, rows)]
                path = [0, *range(2, rows + 1)]
            outputs.append(attention(chunk, [cache], [TreeLayout.tree(cache.offset, parents)])[mx.array(list(path))])
            mx.eval(outputs)
            cache.commit(path)
            assert cache.length < size + sinks + DROP_INTERVAL
        return mx.concatenate(outputs)

    chunked = run(chunks)
    assert_close(chunked, windowed_attention(x, spec, size, sinks), 1e-3)
    if backend.name == "cpu":
        assert_same_bits(chunked, run([len(x)]))


@pytest.mark.parametrize("quantization", [None, FORMATS[1]], ids=str)
def test_each_head_keeps_its_own_rows_in_a_smaller_buffer(backend, quantization):
    attention, cache = after_context(backend, WITHOUT_ROPE, 900, quantization)
    rng = np.random.default_rng(0)
    slots = np.sort([rng.choice(900, 45, replace=False) for _ in range(2)]).astype(np.int32)
    expected = [np.take_along_axis(rows, slots[..., None], axis=1) for rows in leaves(cache.export())]
    bytes_before = cache.nbytes
    cache.keep(mx.array(slots))
    assert_same_rows(cache.export(), expected)
    assert (cache.length, cache.offset) == (45, 900)
    assert cache.nbytes < bytes_before / 4

    restored = attention.make_cache(quantization)
    restored.restore_snapshot(cache.snapshot())
    x = inputs(WITHOUT_ROPE, 3)
    assert restored.offset == 900
    assert_close(*(attention(x, [each], [TreeLayout.chain(900, 3)]) for each in (cache, restored)), 1e-6)


def test_a_window_that_is_rewound_past_its_start_is_empty_at_the_right_position(backend):
    spec = AttentionSpec(2, 1, 32, 0.2, Rope.plain(32, 100), window=8)
    attention, cache = after_context(backend, spec, 300)
    cache.rewind(100)
    assert (cache.length, cache.offset) == (0, 100)
    x = inputs(spec, 1)
    assert_close(attention(x, [cache], [TreeLayout.chain(100, 1)]), mx.tile(x[:, -32:], 2), 2e-3)
