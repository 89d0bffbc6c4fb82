"""Each kind of drafter through the public API."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from scipy.stats import chisquare

from mlx_spec import Chat, MlxSpecError, draft, load, stream_generate
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.vocabulary import write_vocabulary
from mlx_spec.drafters.draft_vocabulary import DraftVocabulary, DraftVocabularyHead
from mlx_spec.engine.rejection import accept_or_resample
from mlx_spec.engine.tree import DraftDistribution, Origin
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.targets import build
from mlx_spec.training.export import export_pair
from mlx_spec.training.run import TrainingJob
from mlx_spec.training.starting_point import first_pair
from tests.support.models import FIXTURES, HYBRID, assert_close, edit_json, load_mlx_lm_model, write_model
from tests.support.trees import path_to

PROMPT = list(range(40, 60))
PUBLISHED_KINDS = [
    *("dflash2", "uzu_bundle_conv", "speculators_dflash", "speculators_dflash2", "dspark"),
    *("target_qwen3_5", "qwen3_5_mtp_split"),
]


def reply(loaded, max_tokens=24, prompt=PROMPT, **options):
    responses = list(stream_generate(*loaded, prompt, max_tokens, **options))
    return [response.token for response in responses], responses[-1].stats.tokens_per_pass


@pytest.mark.parametrize("name", PUBLISHED_KINDS)
@pytest.mark.parametrize("temperature", [0, 3.0])
def test_every_published_kind_leaves_the_text_as_it_was(name, temperature):
    loaded = load(HYBRID, drafter=FIXTURES / name, lookup=False, precise=True)
    options = {"temperature": temperature, "seed": 0}
    assert len(draft(loaded[0], PROMPT, 12)) == 12
    plain, _ = reply(loaded, tree_size=1, **options)
    assert reply(loaded, tree_size=5, **options)[0] == plain
    assert reply(loaded, tree_size=48, **options)[0] == plain


@pytest.mark.parametrize("name", PUBLISHED_KINDS)
def test_every_published_kind_has_long_paths_committed_when_the_target_agrees(name):
    """Random weights are right only by chance. So here the target is steered along each draft, and then off it."""
    model, tokenizer = load(HYBRID, drafter=FIXTURES / name, lookup=False, precise=True)
    chains, text = replace(model, chains_only=True), [*PROMPT, 7]
    for _ in range(3):
        text += [*draft(chains, text, 8).tokens[1:3], 7]

    def run(size):
        script = iter(text[len(PROMPT) :])
        options = {"sampler": lambda _: mx.array([next(script)]), "tree_size": size}
        return list(stream_generate(chains, tokenizer, PROMPT, len(text) - len(PROMPT), **options))

    plain, drafted = run(1), run(8)
    assert drafted[-1].stats.tokens_per_pass > 1.7
    assert_close(mx.stack([r.logprobs for r in drafted]), mx.stack([r.logprobs for r in plain]), 1e-3)


@pytest.mark.parametrize("name", ["dflash2", "speculators_dflash", "target_qwen3_5"])
def test_a_drafter_that_has_gone_back_proposes_as_a_new_one_does(name):
    model, tokenizer = load(HYBRID, drafter=FIXTURES / name, lookup=False, precise=True)
    chats = Chat(model, tokenizer), Chat(model, tokenizer)
    chats[0].send("one two three", max_tokens=9, tree_size=4)
    chats[0].messages.clear()
    first, second = (list(chat.stream("one two three", max_tokens=6, tree_size=6)) for chat in chats)
    assert first[0].stats.cached_tokens > 0 == second[0].stats.cached_tokens
    assert [response._sampled.tree.tokens for response in first[1:]] == [
        response._sampled.tree.tokens for response in second[1:]
    ]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5", "gemma3_text", "lfm2"])
def test_the_same_model_at_fewer_bits_is_a_drafter_that_is_often_right(tiny, kind):
    loaded = load(tiny(kind, 0), drafter=tiny(kind, 5), lookup=False, precise=True)
    for options in ({}, {"temperature": 0.5, "seed": 1}):
        tokens, per_pass = reply(loaded, tree_size=9, **options)
        assert tokens == reply(loaded, tree_size=1, **options)[0]
        assert 1.5 < per_pass < 9


def test_a_moe_mtp_head_reads_alike_whether_its_experts_are_fused_or_not(tiny, tmp_path):
    folder, rng = tiny("qwen3_5_moe", 0), np.random.default_rng(0)
    layer = dict(tree_flatten(load_mlx_lm_model(folder).layers[1].parameters()))
    gate, up, down = (layer.pop(f"mlp.switch_mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
    apart = {
        f"mlp.experts.{n}.{name}_proj.weight": w[n]
        for name, w in (("gate", gate), ("up", up), ("down", down))
        for n in range(8)
    }
    fused = {"mlp.experts.gate_up_proj": mx.concatenate([gate, up], axis=1), "mlp.experts.down_proj": down}
    around = {f"mtp.{name}.weight": mx.ones(128) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    around["mtp.fc.weight"] = mx.array(rng.standard_normal((128, 256), np.float32)) / 16
    shutil.copy(folder / "config.json", tmp_path)
    trees = []
    for experts in (apart, fused):
        arrays = {f"mtp.layers.0.{name}": array for name, array in {**layer, **experts}.items()}
        mx.save_safetensors(str(tmp_path / "model.safetensors"), {**arrays, **around})
        trees.append(draft(load(folder, drafter=tmp_path)[0], PROMPT, 9))
    assert trees[0] == trees[1] and len(trees[0]) == 9


def test_a_small_models_nodes_carry_its_probabilities_along_each_path(tiny):
    tree, stock = (
        draft(load(tiny(), drafter=tiny("qwen3", 0, sharpness=5), precise=True)[0], PROMPT, 40),
        load_mlx_lm_model(tiny("qwen3", 0, sharpness=5)),
    )
    assert max(tree.depths) > 1 and len(tree.children(0)) > 1
    for node in range(1, len(tree)):
        *path, token = (tree.tokens[n] for n in path_to(tree.parents, node))
        assert_close(tree.logprobs[node], log_softmax(stock(mx.array([PROMPT[:-1] + path]))[0, -1])[token], 1e-3)


def test_draft_model_is_mlx_lms_keyword(tiny, llama):
    tokens, per_pass = reply(llama, draft_model=load(tiny("llama", 8))[0], num_draft_tokens=2, tree_size=8)
    assert tokens == reply(llama, tree_size=1)[0] and 1.2 < per_pass <= 3.3


def test_a_small_model_of_another_family_is_refused(tiny, llama, tmp_path):
    with pytest.raises(MlxSpecError, match="another vocabulary"):
        reply(llama, draft_model=load(tiny(vocab_size=640))[0])
    write_model(tmp_path, "llama", 4)

    content = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    edit_json(
        tmp_path / "tokenizer.json",
        model={**content["model"], "vocab": dict(zip(vocab, reversed(vocab.values()), strict=True))},
    )
    with pytest.raises(MlxSpecError, match="another tokenizer"):
        load(tiny(), drafter=tmp_path)


def test_a_block_drafter_reads_a_wrapped_target_as_it_reads_the_tuned_one(monkeypatch):

    trees = []
    for is_tuned in (True, False):
        if not is_tuned:
            monkeypatch.setattr(build, "_layer_matches_mlx_lm", lambda *_: False)
        model, _ = load(HYBRID, drafter=FIXTURES / "dflash", weaver=FIXTURES / "weaver_v2", precise=True)
        trees.append(draft(model, PROMPT, 2))
    assert type(model.target).__name__ == "WrappedTarget"
    assert trees[0].tokens == trees[1].tokens
    assert_close(trees[0].logprobs, trees[1].logprobs, 1e-3)


def test_gemma_4s_drafters_get_the_scaled_embedding_unless_they_say_otherwise(tiny, tmp_path):

    model, tokenizer = load(tiny("gemma4", 0))
    export_pair(tmp_path, first_pair(model, tokenizer, TargetShape.of(model.target), TrainingJob(""), 1), None)
    assert load(tiny("gemma4", 0), drafter=tmp_path)[0].trained_drafter.dflash.config.embedding_scale == 1
    edit_json(tmp_path / "config.json", dflash_config={"mask_token_id": 4, "target_layer_ids": [1]})
    loaded = load(tiny("gemma4", 0), drafter=tmp_path)
    assert loaded[0].trained_drafter.dflash.config.embedding_scale == 8
    assert reply(loaded, tree_size=8)[0] == reply(loaded, tree_size=1)[0]


def test_a_shortlist_scores_its_tokens_and_the_texts_as_the_whole_head_does(llama):
    backend, hidden = llama[0].target.backend.as_precise(), mx.random.normal((3, 128), key=mx.random.key(0))
    table = backend.embedding_table(Matrix(llama[0].target.head.rows(mx.arange(512))))
    head = DraftVocabularyHead(DraftVocabulary(range(100, 200), table, backend, None))
    head.update([150, 7, 300, 7])
    assert head.suits_text
    assert sorted(head.ids.tolist()) == [7, *range(100, 200), 300]
    assert_close(head(hidden), table(hidden)[:, head.ids])
    head.update([150, 7, 300, 7, *range(400, 430)])
    assert not head.suits_text


def test_a_damaged_draft_vocabulary_is_named(tmp_path):

    folder = shutil.copytree(FIXTURES / "dflash", tmp_path / "drafter")
    write_vocabulary(folder, list(range(64)))
    loaded = load(HYBRID, drafter=folder, lookup=False)
    trees = [response._sampled.tree for response in stream_generate(*loaded, PROMPT, 3, tree_size=8)]
    assert max(trees[1].tokens[1:]) < 64 <= max(draft(loaded[0], PROMPT, 8).tokens[1:])
    write_vocabulary(folder, [1, 512])
    with pytest.raises(MlxSpecError, match=r"draft_vocabulary\.json is damaged"):
        load(HYBRID, drafter=folder)


@pytest.mark.parametrize("is_drawn", [True, False])
def test_leviathans_rule_keeps_the_distribution(is_drawn):
    dice, target = np.random.default_rng(0), np.array([0.1, 0.4, 0.0, 0.2, 0.3])
    tokens, offered = np.array([2, 0, 1]), np.array([0.2, 0.5, 0.3])
    proposals = (
        (dice.choice(tokens, p=offered), Origin(distribution=DraftDistribution(tokens, offered)))
        if is_drawn
        else (3, Origin())
        for _ in range(4000)
    )
    counts = np.bincount([accept_or_resample(target.copy(), proposal, dice) for proposal in proposals], minlength=5)
    assert counts[2] == 0 and chisquare(counts[target > 0], 4000 * target[target > 0]).pvalue > 0.01


def test_rejection_sampling_gives_the_targets_distribution_of_pairs_of_tokens(tiny):
    """The first token is forced, so the second is the first that a draft decides, and the third follows it."""
    loaded, stock = (
        load(tiny("llama", 0), drafter=tiny("llama", 3), lookup=False, precise=True),
        load_mlx_lm_model(tiny("llama", 0)),
    )

    def force_first(tokens, logits):
        return logits if tokens.size > 2 else mx.where(mx.arange(512) == 9, 0.0, -mx.inf)[None]

    def best_three(tokens):
        logits = stock(mx.array([tokens]))[0, -1]
        ids = mx.argsort(-logits)[:3]
        return zip(ids.tolist(), mx.softmax(logits[ids] / 0.3).tolist(), strict=True)

    expected = {(a, b): p * q for a, p in best_three([4, 5, 9]) for b, q in best_three([4, 5, 9, a])}
    options = {
        "temperature": 0.3,
        "top_k": 3,
        "acceptance": "rejection",
        "logits_processors": [force_first],
        "tree_size": 3,
    }
    replies = [reply(loaded, 4, [4, 5], seed=seed, **options) for seed in range(300)]
    counts = [sum(tuple(tokens[1:3]) == pair for tokens, _ in replies) for pair in expected]
    assert sum(counts) == 300 and 1.1 < np.mean([per_pass for _, per_pass in replies]) < 2.9
    assert chisquare(counts, 300 * np.array(list(expected.values())) / sum(expected.values())).pvalue > 0.01
    assert reply(loaded, 4, [4, 5], seed=7, **options) == replies[7]
