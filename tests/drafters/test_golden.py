"""The drafters against values that their publishers' packages computed."""

import shutil
from dataclasses import replace
from functools import cache

import mlx.core as mx
import pytest

from mlx_spec import draft, load
from mlx_spec.checkpoints.drafters import TargetShape, read_drafter, read_weaver
from mlx_spec.checkpoints.mtp import mtp_arrays, read_mtp
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.sampling import log_softmax
from tests.support.models import FIXTURES, HYBRID, assert_close, edit_json, load_mlx_lm_model, native_target
from tests.support.trees import path_to

SHAPE = TargetShape(128, 512, 8)


@cache
def golden(name):
    return mx.load(str(FIXTURES / name / "expected.safetensors"))


def rounds(name):
    values = golden(name)
    prefixes = sorted({key.partition(".")[0] for key in values if key.startswith("round")})
    assert len(prefixes) >= 2
    return [{key.partition(".")[2]: value for key, value in values.items() if key.startswith(p)} for p in prefixes]


def folder(name):
    return FIXTURES / name / "speculator" if name.startswith("uzu") else FIXTURES / name


def tables(backend):
    text = load_mlx_lm_model(HYBRID).language_model
    return backend.embedding_table(Matrix.from_module(text.model.embed_tokens)), backend.embedding_table(
        Matrix.from_module(text.lm_head)
    )


def blocks(dflash, name, scale=1):
    stores = dflash.make_caches()
    for values in rounds(name):
        dflash.extend(
            stores, scale * golden(name)["target_features"][stores[0].length : values["anchor_position"].item()]
        )
        yield dflash.block(stores, values["block_ids"][0].item(), values["block_ids"].size), values


@pytest.mark.parametrize(
    "name",
    [
        "dflash",
        "dflash_legacy",
        "uzu_bundle",
        "uzu_bundle_old",
        "uzu_bundle_conv",
        "dflash2",
        "speculators_dflash",
        "speculators_dflash2",
        "dspark",
    ],
)
def test_dflash(backend, name):
    backend = backend.as_precise()
    dflash = DFlash(read_drafter(folder(name), SHAPE, None), backend, *tables(backend))
    for hidden, values in blocks(dflash, name):
        assert_close(hidden, values["draft_hidden"])
        assert_close(dflash.logits(hidden[dflash.config.first_row :]), values["draft_logits"])
    if "draft_to_target" in golden(name):
        assert dflash.head_ids.tolist() == golden(name)["draft_to_target"].tolist()


@pytest.mark.parametrize(("name", "path"), [("dflash2", "sampled_ids"), ("speculators_dflash2", "selected_ids")])
def test_dflash2s_selector(backend, name, path):
    backend = backend.as_precise()
    dflash = DFlash(read_drafter(folder(name), SHAPE, None), backend, *tables(backend))
    for hidden, values in blocks(dflash, name):
        assert dflash.selector.top_k == values["candidate_ids"].shape[1]
        ids, rows = values["candidate_ids"], TreeLayout.chain(0, hidden.shape[0] - 1)
        score = dflash.selector.scorer(hidden[1:], ids, mx.take_along_axis(values["draft_logits"], ids, axis=1))
        previous = mx.concatenate([values["block_ids"][:1], values[path][:-1]])
        assert_close(mx.exp(score(ExpansionStep(previous, rows.depths, rows.mask))), values["candidate_probs"])


def test_a_speculators_dflash2s_window_is_not_causal_unless_its_config_says_so(tmp_path):
    name = "speculators_dflash2"
    backend = Backend()
    drafter = shutil.copytree(folder(name), tmp_path / name)

    def error(non_causal):
        edit_json(drafter / "config.json", sliding_window_non_causal=non_causal)
        dflash = DFlash(read_drafter(drafter, SHAPE, None), backend, *tables(backend))
        return max(mx.abs(hidden - values["draft_hidden"]).max().item() for hidden, values in blocks(dflash, name))

    assert error(None) < 2e-4
    assert error(False) > 0.1


def test_dsparks_heads(backend):
    backend = backend.as_precise()
    dflash = DFlash(read_drafter(folder("dspark"), SHAPE, None), backend, *tables(backend))
    for hidden, values in blocks(dflash, "dspark"):
        assert_close(dflash.logits(hidden) + dflash.markov.bias(values["previous_ids"]), values["markov_logits"])
        assert_close(dflash.markov.confidence(hidden, values["previous_ids"])[:, 0], values["confidence_logits"])


@pytest.mark.parametrize("added", [0, 1], ids=["as stored", "with the 1 added to its norms"])
def test_mtp(backend, added, tmp_path):
    arrays = {name: array.astype(mx.float32) + added * ("norm" in name) for name, array in mtp_arrays(HYBRID).items()}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), arrays)
    shutil.copy(HYBRID / "config.json", tmp_path)
    backend, values = backend.as_precise(), golden("qwen3_5_mtp")
    head = read_mtp(tmp_path, native_target(HYBRID, backend), backend, None)
    store, hidden, states = head.layer.mixer.new_state(), values["target_hidden"], []
    for rows in (slice(21), slice(21, 22), slice(22, 23)):
        states.append(head(values["token_ids"][rows], hidden, store, TreeLayout.chain(store.length, hidden.shape[0])))
        store.commit(range(hidden.shape[0]))
        hidden = states[-1][-1:]
    assert_close(mx.concatenate(states), values["hidden"])
    assert_close(head.head(mx.concatenate(states)), values["logits"])


@pytest.mark.parametrize("name", ["dflash", "uzu_bundle"])
def test_quantised_in_16_bits_with_features_beyond_float16(name):
    narrow, wide = (
        DFlash(read_drafter(folder(name), SHAPE, 4), backend.for_drafter(), *tables(backend))
        for backend in (Backend(mx.float16), Backend())
    )
    for (hidden, _), (expected, _) in zip(blocks(narrow, name, scale=1e5), blocks(wide, name), strict=True):
        assert mx.abs(hidden - expected).mean() < 0.1 * mx.abs(expected).mean()


@pytest.mark.parametrize("name", ["weaver_v1", "weaver_v2", "uzu_bundle", "uzu_bundle_old", "uzu_bundle_conv"])
def test_weaver(backend, name):
    backend = backend.as_precise()
    weaver = Weaver(read_weaver(folder(name), SHAPE, None), backend, *tables(backend))
    for values, drafted in zip(rounds(name), rounds(name if "uzu" in name else "dflash"), strict=True):
        pools = values["candidate_ids"], values["candidate_logits"]
        score = weaver.scorer(values["target_hidden"][None], drafted["draft_hidden"][1:], *pools)
        tree, scores = TreeLayout.tree(0, values["node_parents"].tolist()), []
        for first in range(0, tree.depths.size, 3):
            wave = slice(first, first + 3)
            scores.append(
                score(ExpansionStep(values["node_ids"][wave], tree.depths[wave], tree.mask[wave, : first + 3]))
            )
        assert_close(mx.concatenate(scores), log_softmax(values.get("node_logits_erf", values["node_logits"])))


def test_a_bundles_weights_are_rounded_once_only():
    expected = golden("uzu_bundle")["dense.context_projection"]
    fc = Backend().linear(read_drafter(folder("uzu_bundle"), SHAPE, 4).fc)
    assert_close(fc(mx.eye(expected.shape[1])).T, expected, 1e-6)


@pytest.mark.parametrize("backend_name", ["auto", "mlx"])
class TestDraft:
    """From the target's own pass to the public `draft`."""

    tokens = golden("target_qwen3_5")["input_ids"].tolist()[:22]

    def test_without_a_weaver_nodes_carry_dflashs_probabilities(self, backend_name):
        model, _ = load(HYBRID, drafter=folder("dflash"), precise=True, backend=backend_name)
        tree, logprobs = draft(model, self.tokens, 40), log_softmax(golden("dflash")["round0.draft_logits"])
        assert (len(tree), tree.tokens[0], tree.parents[0]) == (40, self.tokens[-1], -1)
        assert_close(
            tree.logprobs[1:],
            [logprobs[d - 1, t].item() for d, t in zip(tree.depths[1:], tree.tokens[1:], strict=True)],
        )

    @pytest.mark.parametrize("name", ["dflash2", "speculators_dflash2"])
    def test_dflash2s_best_chain_is_its_selectors(self, backend_name, name):
        model, _ = load(HYBRID, drafter=folder(name), precise=True, backend=backend_name)
        chains = replace(model, chains_only=True)
        assert draft(chains, self.tokens, 8).tokens[1:] == golden(name)["round0.selected_ids"].tolist()

    @pytest.mark.parametrize(("name", "key"), [("dspark", "markov_logits"), ("speculators_dflash", "draft_logits")])
    def test_a_reduced_vocabulary_gives_the_targets_ids(self, backend_name, name, key):
        tree = draft(load(HYBRID, drafter=folder(name), precise=True, backend=backend_name)[0], self.tokens, 16)
        expected = dict(
            zip(
                golden(name)["draft_to_target"].tolist(),
                log_softmax(golden(name)[f"round0.{key}"][0]).tolist(),
                strict=True,
            )
        )
        assert tree.tokens[1] == max(expected, key=expected.get)
        assert_close(
            [tree.logprobs[node] for node in tree.children(0)],
            [expected[tree.tokens[node]] for node in tree.children(0)],
        )

    def test_mtp_nodes_carry_the_heads_probabilities(self, backend_name):
        tree = draft(load(HYBRID, drafter=HYBRID, precise=True, backend=backend_name)[0], self.tokens, 16)
        expected, first = log_softmax(golden("qwen3_5_mtp")["logits"][20]), tree.children(0)
        assert_close(
            [tree.logprobs[node] for node in first], [expected[tree.tokens[node]].item() for node in first], 1e-3
        )

    @pytest.mark.parametrize(("drafter", "weaver"), [("dflash", "weaver_v2"), ("uzu_bundle", "uzu_bundle")])
    def test_with_a_weaver_they_carry_its(self, backend_name, drafter, weaver):
        named = "auto" if weaver == drafter else FIXTURES / weaver
        model, _ = load(HYBRID, drafter=FIXTURES / drafter, weaver=named, precise=True, backend=backend_name)
        tree, values = draft(model, self.tokens, 64), rounds(weaver)[0]
        ids, parents, logprobs = (
            values["node_ids"].tolist(),
            values["node_parents"].tolist(),
            log_softmax(values["node_logits"]),
        )
        known = {tuple(ids[n] for n in path_to(parents, node)): node for node in range(len(ids))}
        checked = 0
        for node in range(1, 64):
            path = tuple(tree.tokens[n] for n in path_to(tree.parents, tree.parents[node]))
            if path in known:
                index = values["candidate_ids"][len(path) - 1].tolist().index(tree.tokens[node])
                assert tree.logprobs[node] == pytest.approx(logprobs[known[path], index].item(), abs=5e-4)
                checked += 1
        assert checked >= 10
