"""After an image, a reply has Transformers' tokens, however it is drafted, batched or cached."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import batch_generate, load, stream_generate
from mlx_spec.engine import images
from mlx_spec.engine.images import mrope_of
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.targets.native import eviction
from tests.support.images import GEMMA, QWEN, cases, question, seeing
from tests.support.models import FIXTURES, HYBRID, assert_close, assert_same_bits, edit_json
from tests.support.requests import new_request
from tests.support.trees import with_oracle

NAMES = [path.name for path in sorted(FIXTURES.glob("vision_*"))]
ALL_CASES = [(name, case) for name in NAMES for case in cases(name)]
NO_THINKING = {"enable_thinking": False}


def reply(model, tokenizer, messages, max_tokens=24, **options):
    return list(stream_generate(model, tokenizer, messages, max_tokens, **NO_THINKING, **options))


def tokens_of(responses):
    return [response.token for response in responses]


def assert_plain_and_drafted_replies(model, tokenizer, case):
    plain = reply(model, tokenizer, case["messages"], tree_size=1)
    assert_close(plain[0].logprobs, log_softmax(mx.array(case["first_logits"])))
    assert tokens_of(plain) == case["greedy_ids"]
    drafting = with_oracle(model, case["prompt_ids"] + case["greedy_ids"])
    drafted = reply(drafting, tokenizer, case["messages"], tree_size=6, prefill_step_size=7)
    assert tokens_of(drafted) == case["greedy_ids"]
    assert 3 < drafted[-1].stats.passes < 20


@pytest.mark.parametrize(("name", "case"), ALL_CASES)
def test_every_case_has_transformers_prompt_and_reply(name, case):
    case = cases(name)[case]
    assert new_request(*seeing(name), case["messages"], options=NO_THINKING).prompt.tokens == case["prompt_ids"]
    assert_plain_and_drafted_replies(*seeing(name), case)


@pytest.mark.slow  # MLX's own operations are slow on a CPU. The next test covers them in every run.
@pytest.mark.parametrize("name", NAMES)
def test_so_it_has_with_mlxs_own_operations(name):
    assert_plain_and_drafted_replies(*seeing(name, "mlx"), cases(name)["two_images"])


@pytest.mark.parametrize("name", NAMES)
def test_so_have_its_first_logits_with_mlxs_own_operations(name):
    case = cases(name)["one_image"]
    responses = reply(*seeing(name, "mlx"), case["messages"], 2, tree_size=1)
    assert_close(responses[0].logprobs, log_softmax(mx.array(case["first_logits"])))
    assert tokens_of(responses) == case["greedy_ids"][:2]


@pytest.mark.parametrize("name", NAMES)
def test_so_it_has_in_a_batch_and_with_several_passes_for_an_image(name, monkeypatch):
    monkeypatch.setattr(images, "MAX_PASS_ROWS", 10)
    chosen = cases(name).values()
    prompts = [case["messages"] for case in chosen]
    options = {"max_tokens": 24, "return_token_ids": True, "prefill_batch_size": 2, **NO_THINKING}
    assert batch_generate(*seeing(name), prompts, **options).token_ids == [case["greedy_ids"] for case in chosen]


def test_each_pair_of_channels_has_transformers_position():
    case = cases(QWEN)["two_images"]
    prompt = new_request(*seeing(), case["messages"], options=NO_THINKING).prompt
    mrope = mrope_of(image.span for image in prompt.images)
    axes = [0, 1, 2, 0, 1, 2, 0, 1]  # The sections are 3, 3 and 2.
    assert mrope.pair_positions(range(len(prompt)), 8).tolist() == np.array(case["position_ids"])[axes].T.tolist()
    assert mrope.offset_at(len(prompt)) == case["position_offset"]


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *((QWEN, name) for name in ("dflash", "uzu_bundle", QWEN, "eagle3_specforge")),
        *(pytest.param(QWEN, name, marks=pytest.mark.slow) for name in ("dflash2", "dspark", "dspine", "jetspec")),
        (GEMMA, "gemma4_assistant"),
    ],
)
def test_every_kind_of_drafter_keeps_the_reply_and_has_long_paths_committed(name, drafter, tmp_path):
    folder = FIXTURES / drafter
    if name == GEMMA:  # The assistant was made for a target with another window.
        folder = shutil.copytree(folder, tmp_path / drafter)
        config = json.loads((folder / "config.json").read_text())
        edit_json(folder / "config.json", text_config={**config["text_config"], "sliding_window": 48})
    model, tokenizer = load(FIXTURES / name, drafter=folder, lookup=False, precise=True)
    case = cases(name)["two_images"]
    assert tokens_of(reply(model, tokenizer, case["messages"], 8, tree_size=8)) == case["greedy_ids"][:8]

    # Random weights are right only by accident. So the target is steered along each draft, and then off it.
    model = replace(model, chains_only=True)

    def recite(script, tree_size, more=0):
        tokens = iter([*script, *[7] * more])
        options = {"sampler": lambda _: mx.array([next(tokens)]), "tree_size": tree_size}
        return reply(model, tokenizer, case["messages"], len(script) + more, **options)

    script = [7]
    for _ in range(2):
        script += [*recite(script, 4, more=4)[len(script)]._sampled.tree.tokens[1:3], 7]
    drafted = recite(script, 4)
    assert drafted[-1].stats.tokens_per_pass > 1.7
    assert_close(*(mx.stack([each.logprobs for each in both]) for both in (drafted, recite(script, 1))), atol=1e-3)


def test_a_small_model_that_cannot_see_keeps_the_reply():
    case = cases(QWEN)["two_images"]
    small, _ = load(HYBRID, drafter=None)
    drafted = reply(*seeing(), case["messages"], 8, draft_model=small, tree_size=4)
    assert tokens_of(drafted) == case["greedy_ids"][:8]
    assert len(drafted[1]._sampled.tree) == 4


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", [QWEN, GEMMA])
@pytest.mark.parametrize("cache", [{}, {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 40}])
def test_sampling_at_4_bits_has_the_same_bits_with_and_without_drafts(name, cache):
    model, tokenizer = load(FIXTURES / name, drafter=None, bits=4)
    case = cases(name)["two_images"]
    options = {"temperature": 1, "seed": 3, **cache}
    plain = reply(model, tokenizer, case["messages"], tree_size=1, **options)
    drafting = with_oracle(model, case["prompt_ids"] + tokens_of(plain))
    drafted = reply(drafting, tokenizer, case["messages"], tree_size=8, prefill_step_size=5, **options)
    assert drafted[-1].stats.tokens_per_pass > 1.2
    assert_same_bits(*(mx.stack([each.logprobs for each in both]) for both in (drafted, plain)))


@pytest.mark.slow  # It is for `--mac` and for a GPU, where the activations have 16 bits.
@pytest.mark.parametrize("name", NAMES)
def test_the_default_precision_is_close_to_transformers(name):
    case = cases(name)["two_images"]
    (response,) = reply(*load(FIXTURES / name, drafter=None), case["messages"], 1)
    assert np.corrcoef(response.logprobs.tolist(), case["first_logits"])[0, 1] > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_the_exact_mode_has_the_same_bits_with_and_without_drafts(name):
    model, tokenizer = load(FIXTURES / name, drafter=None, bits=4, exact=True)
    case = cases(name)["one_image"]
    plain = reply(model, tokenizer, case["messages"], 8, tree_size=1)
    drafting = with_oracle(model, case["prompt_ids"] + tokens_of(plain))
    drafted = reply(drafting, tokenizer, case["messages"], 8, tree_size=4, prefill_step_size=9)
    assert_same_bits(*(mx.stack([each.logprobs for each in both]) for both in (drafted, plain)))


def test_the_ngram_cache_never_drafts_a_placeholder():
    model, tokenizer = seeing()
    start, placeholder = tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>"])
    responses = reply(model, tokenizer, [question()], 4, tree_size=8, sampler=lambda _: mx.array([start]))
    drafted = {token for response in responses[1:] for token in response._sampled.tree.tokens[1:]}
    assert drafted and placeholder not in drafted


def test_eviction_scores_keys_from_the_position_and_not_from_the_length(monkeypatch):
    positions = []
    monkeypatch.setattr(eviction.TriAttentionBudget, "evict", lambda _, cache, at: positions.append(at - cache.length))
    request = new_request(*seeing(), [question("Why? " * 60)], 1, {"tree_size": 1})
    budget = eviction.TriAttentionBudget(32, "", {})
    request.settings = replace(request.settings, cache=replace(request.settings.cache, budget=budget))
    list(run_alone(request))
    assert set(positions[1:]) == {cases(QWEN)["one_image"]["position_offset"]}
