"""Random trees, and a drafter that is often right and sometimes wrong."""

import random
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from mlx_spec.engine.tree import Tree


@st.composite
def parent_lists(draw, max_size=20):
    size = draw(st.integers(1, max_size))
    return [-1] + [node - 1 - draw(st.integers(0, node - 1)) for node in range(1, size)]


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


@dataclass
class Oracle:
    """Knows the text to come, and hides it among wrong branches, each token with probability `accuracy`."""

    text: list[int]  # prompt and reply
    accuracy: float = 0.6
    target_layer_ids = ()
    nbytes = 0

    def start(self):
        return self

    def fork(self):
        return self

    def rewind(self, length):
        pass

    def propose(self, tokens, wanted):
        rng = random.Random(len(tokens))
        tree, right = Tree.chain(tokens[-1:]), 0
        for _ in range((wanted.draft_budget or wanted.size) - 1):
            parent, token = rng.randrange(len(tree)), rng.randrange(500)
            ahead = len(tokens) + tree.depths[right]
            extends = ahead < len(self.text) and rng.random() < self.accuracy
            if extends:
                parent, token = right, self.text[ahead]
            if wanted.chain and parent != len(tree) - 1:
                parent, extends = len(tree) - 1, False
            if tree.depths[parent] < wanted.max_depth and tree.child(parent, token) is None:
                right = len(tree) if extends else right
                tree = Tree([*tree.tokens, token], [*tree.parents, parent], [*tree.logprobs, 0.0])
        return tree


def with_oracle(model, text, accuracy=0.6):
    return replace(model, trained_drafter=Oracle(text, accuracy), lookup=False)
