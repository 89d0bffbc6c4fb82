from dataclasses import dataclass

import pytest

from mlx_spec import stream_generate
from mlx_spec.benchmark.compare import compare
from mlx_spec.benchmark.prompts import BUILT_IN
from mlx_spec.benchmark.runners import OurArm, Run
from mlx_spec.generation.chat_template import prompt_tokens


@dataclass
class Scripted:
    name = "scripted"
    tokens: list

    def run(self, prompt, max_tokens):
        return Run(self.tokens, seconds=0.5, passes=2)


def test_figures_and_the_gap_where_a_text_parts(llama):
    responses = list(stream_generate(*llama, prompt_tokens(llama[1], BUILT_IN[0].messages), 5))
    other = Scripted([response.token for response in responses[:4]] + [7])
    _, row = compare(OurArm("plain", *llama, 1), [other], BUILT_IN[:1], 5)["rows"]
    assert (row["tokens_per_second"], row["tokens_per_pass"], row["same_text"]) == (8, 2, 0)
    assert row["largest_logit_gap"] == pytest.approx(
        (responses[4].logprobs.max() - responses[4].logprobs[7]).item(), abs=1e-3
    )


def test_a_reply_that_loops_is_flagged_and_left_out(llama):
    stuck = OurArm("plain", *llama, 1, {"logit_bias": {7: 100}})
    assert compare(stuck, [], BUILT_IN[:1], 40) == {"looping_replies": [{"category": "code", "prompt": 1}], "rows": []}
