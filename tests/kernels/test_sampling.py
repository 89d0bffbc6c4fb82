import mlx.core as mx
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.sample_utils import make_sampler

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.sampling import SamplingParams, log_softmax
from tests.support.models import assert_close

LOGITS = mx.array(np.random.default_rng(3).standard_normal(37) * 1.5, mx.float32)
DRAWS = 20000


def logits(rows, size, seed):
    return mx.array(np.random.default_rng(seed).standard_normal((rows, size)) * 3, mx.float32)


def p_value(ours, theirs):
    counts = np.array([np.bincount(np.array(tokens), minlength=LOGITS.size) for tokens in (ours, theirs)])
    return scipy.stats.chi2_contingency(counts[:, counts.sum(axis=0) > 0]).pvalue


def mlx_lm_draws(temperature, **filters):
    mx.random.seed(0)
    return make_sampler(temperature, **filters)(mx.broadcast_to(log_softmax(LOGITS), (DRAWS, LOGITS.size)))


def draws(backend, row, sampling):
    return backend.sample(mx.broadcast_to(row, (DRAWS, row.size)), sampling, sampling.keys(range(DRAWS)))


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.7}, {"top_k": 5}, {"min_p": 0.15}, {"top_p": 0.8, "top_k": 9, "min_p": 0.02}], ids=str
)
@pytest.mark.parametrize("temperature", [0.6, 1.7])
def test_frequencies_match_mlx_lm(backend, temperature, filters):
    ours = draws(backend, LOGITS, SamplingParams(temperature, **filters))
    assert p_value(ours, mlx_lm_draws(temperature, **filters)) > 1e-3


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"min_p": 0.15}], ids=str)
def test_frequencies_differ_if_temperature_comes_before_the_filters(filters):
    ours = draws(Backend(), LOGITS / 1.7, SamplingParams(1.0, **filters))
    assert p_value(ours, mlx_lm_draws(1.7, **filters)) < 1e-9


@given(
    size=st.integers(1, 3000),
    seed=st.integers(0, 99),
    top_p=st.sampled_from([1.0, 0.9, 0.01]),
    top_k=st.integers(0, 60),
)
def test_sampled_tokens_match_the_reference(cpu, size, seed, top_p, top_k):
    x = logits(4, size, seed)
    sampling = SamplingParams(0.9, top_p, top_k, seed=seed)
    keys = sampling.keys([0, 1, 1, 10**6])
    assert cpu.sample(x, sampling, keys).tolist() == Backend().sample(x, sampling, keys).tolist()
    assert cpu.argmax(x).tolist() == np.argmax(x, axis=1).tolist()


@given(size=st.integers(1, 3000), k=st.integers(1, 600), seed=st.integers(0, 99))
def test_top_k(backend, size, k, seed):
    x = logits(3, size, seed)
    k = min(k, size)
    ids, logprobs = backend.top_k(x, k)
    expected = scipy.special.log_softmax(np.array(x), axis=1)
    assert_close(logprobs, -np.sort(-expected)[:, :k], 1e-5)
    assert_close(np.take_along_axis(expected, np.array(ids), axis=1), logprobs, 1e-5)


def test_ties_and_forbidden_tokens(backend):
    sampling = SamplingParams(5.0, top_p=0.99)
    x = mx.full((50, 100), -mx.inf)
    x[:, mx.array([41, 17, 99])] = 2.0
    assert set(backend.argmax(x).tolist()) == {17}
    assert set(backend.sample(x, sampling, sampling.keys(range(50))).tolist()) == {17, 41, 99}


def test_noise_is_gumbel_and_the_same_on_every_backend(backend):
    tokens = mx.broadcast_to(mx.arange(50001), (4, 50001))
    keys = SamplingParams(seed=-7).keys(range(4))
    noise = np.array(backend.gumbel(tokens, keys))
    assert_close(noise, Backend().gumbel(tokens, keys), 1e-4)
    assert scipy.stats.kstest(noise.flatten(), "gumbel_r").pvalue > 1e-3
    assert abs(np.corrcoef(noise)[np.triu_indices(4, 1)]).max() < 0.02


def test_noise_stays_finite_at_both_ends_of_the_hash(backend):
    # For token 0 and a first key word of 0, the hash is that of the second word. The two below hash to 0 and 2**32 - 1.
    def unscramble(x):
        x ^= x >> 16
        x = x * pow(0x846CA68B, -1, 2**32) % 2**32
        x ^= x >> 15 ^ x >> 30
        x = x * pow(0x7FEB352D, -1, 2**32) % 2**32
        return x ^ x >> 16

    keys = mx.array(np.array([[0, 0], [0, unscramble(2**32 - 1)]], np.uint32))
    assert_close(backend.gumbel(mx.zeros((2, 1), mx.int32), keys), [[22.1807], [-2.8115]], 1e-3)
