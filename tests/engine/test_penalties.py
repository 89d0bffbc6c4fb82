"""The penalties of a whole tree are those that mlx-lm's logits processors give each node."""

import mlx.core as mx
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.sample_utils import make_logits_processors

from mlx_spec.engine.penalties import Penalties
from mlx_spec.engine.tree import Tree
from tests.support.arrays import normal
from tests.support.models import assert_close
from tests.support.trees import parent_lists, path_to

VOCAB_SIZE = 9  # so small that tokens repeat
TOKENS = st.integers(0, VOCAB_SIZE - 1)
CONTEXT_SIZES = st.sampled_from([0, 1, 2, 5, 40])
OPTIONS = {
    "logit_bias": st.dictionaries(TOKENS, st.sampled_from([-100.0, 0.5])),
    "repetition_penalty": st.sampled_from([0, 0.5, 1.3]),
    "repetition_context_size": CONTEXT_SIZES,
    "presence_penalty": st.sampled_from([-1.0, 0.7]),
    "presence_context_size": CONTEXT_SIZES,
    "frequency_penalty": st.sampled_from([-0.2, 0.4]),
    "frequency_context_size": CONTEXT_SIZES,
}


@given(
    st.fixed_dictionaries({}, optional=OPTIONS), st.lists(TOKENS, min_size=1, max_size=30), parent_lists(), st.data()
)
def test_each_node_gets_what_mlx_lm_gives_its_own_text(options, history, parents, data):
    tokens = [history[-1], *(data.draw(TOKENS) for _ in parents[1:])]
    logits = normal(len(parents), VOCAB_SIZE)
    actual = Penalties(**options).apply(logits, history, Tree(tokens, parents, []).paths)
    for node in range(len(parents)):
        text = history[:-1] + [tokens[ancestor] for ancestor in path_to(parents, node)]
        expected = normal(len(parents), VOCAB_SIZE)[node : node + 1]
        for processor in make_logits_processors(**options):
            expected = processor(mx.array(text), expected)
        assert_close(actual[node], expected[0], 1e-5)
    assert_close(logits, normal(len(parents), VOCAB_SIZE), 0)  # The target's own output is left as it was.
