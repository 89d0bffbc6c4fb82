"""The first run of `qwen3.5-9b`, through the real hub client, with the tiny fixtures under the real names."""

import json

import mlx.core as mx
import pytest

from mlx_spec import generate, load
from mlx_spec.zoo.cards import all_cards
from tests.support.hub import Hub, files_of
from tests.support.models import FIXTURES, HYBRID

TARGET, BUNDLE, DFLASH = "mlx-community/Qwen3.5-9B-4bit", "trymirai/Qwen3.5-9B-M", "z-lab/Qwen3.5-9B-DFlash"
CARD = all_cards()["qwen3.5-9b"]
PINNED = CARD.target.revision
BUNDLE_PIN, DFLASH_PIN = (pairing.drafter.revision for pairing in CARD.pairings)
GENERATE = ("generate", "--model", "qwen3.5-9b", "-p", "hello", "-m", "6", "--json")


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """The tiny target with a head of zeros. It always picks token 0, and so does any drafter, through that head."""
    weights, path = mx.load(str(HYBRID / "model.safetensors")), tmp_path_factory.mktemp("head") / "model.safetensors"
    mx.save_safetensors(str(path), {**weights, "lm_head.weight": mx.zeros_like(weights["lm_head.weight"])})
    return {**files_of(HYBRID), "model.safetensors": path.read_bytes()}


@pytest.fixture
def hub(tmp_path, predictable):
    with Hub(tmp_path) as hub:
        hub.publish(TARGET, predictable, PINNED)
        uzus_own_target = {"config.json": b"{}", "model.safetensors": b"not for us"}
        hub.publish(
            BUNDLE, files_of(FIXTURES / "uzu_bundle/speculator", "speculator/") | uzus_own_target, "main", BUNDLE_PIN
        )
        hub.publish(DFLASH, files_of(FIXTURES / "dflash"), "main", DFLASH_PIN)
        yield hub
        hub.shutdown()


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, words):
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr
    assert words in result.stderr


def test_chat_from_an_empty_cache_and_then_offline(hub):
    first = hub.run("chat", "--model", "qwen3.5-9b", "-m", "6", "--temp", "0", stdin="hello\n")
    assert (first.returncode, first.stdout) == (0, "!!!!!!\n"), first.stderr
    assert "DFlash + Weaver + lookup" in first.stderr.splitlines()[0]
    assert {name.rpartition("/")[0] for name in hub.downloads} == {TARGET, f"{BUNDLE}/speculator"}
    (verdict,) = hub.home.rglob("verdicts/*.json")
    written = verdict.stat().st_mtime_ns

    hub.requests.clear()
    offline = hub.run(*GENERATE, HF_HUB_OFFLINE="1")
    assert (succeeded(offline)["drafter"], succeeded(offline)["weaver"], offline.stderr) == (BUNDLE, BUNDLE, "")
    listed = {entry["name"]: entry for entry in succeeded(hub.run("models", "--json"))["models"]}
    assert [entry["on_disk"] for entry in (listed["qwen3.5-9b"], *listed["qwen3.5-9b"]["drafters"])] == [
        True,
        True,
        False,
    ]
    assert not listed["qwen3.5-4b"]["on_disk"]
    assert (hub.requests, verdict.stat().st_mtime_ns) == ([], written)

    hub.repositories.clear()  # as good as no network
    assert succeeded(hub.run(*GENERATE))["drafter"] == BUNDLE


def test_poor_drafters_give_way_to_lookup_and_are_not_loaded_again(hub):
    hub.publish(TARGET, files_of(HYBRID), PINNED)
    first = hub.run(*GENERATE)
    assert succeeded(first)["drafter"] is None
    assert succeeded(first)["text"] == generate(*load(HYBRID), "hello", max_tokens=6, tree_size=1)
    (line,) = first.stderr.splitlines()
    assert all(words in line for words in ("lookup alone", BUNDLE, DFLASH, "tokens per pass"))
    verdicts = {path: path.stat().st_mtime_ns for path in hub.home.rglob("verdicts/*.json")}
    assert hub.run(*GENERATE).stderr == first.stderr
    assert [path.stat().st_mtime_ns for path in verdicts] == list(verdicts.values())
    assert len(verdicts) == 3  # the last for the target's own MTP head
    assert succeeded(hub.run(*GENERATE, "--drafter", BUNDLE))["weaver"] == BUNDLE
    assert f"{BUNDLE}/model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_a_missing_drafter_gives_way_unless_it_was_named(hub):
    bundle = hub.repositories.pop(BUNDLE)
    result = hub.run(*GENERATE)
    assert (succeeded(result)["drafter"], succeeded(result)["weaver"]) == (DFLASH, None)
    (line,) = result.stderr.splitlines()
    assert f"Drafting with {DFLASH}, in place of {BUNDLE}" in line
    assert_refused(hub.run(*GENERATE, "--drafter", BUNDLE), "hub does not offer it")
    hub.repositories[BUNDLE] = bundle
    assert succeeded(hub.run(*GENERATE))["drafter"] == BUNDLE


def test_only_the_shard_with_the_mtp_head_is_downloaded(hub, tmp_path):
    arrays, files = mx.load(str(HYBRID / "model.safetensors")), {"config.json": (HYBRID / "config.json").read_bytes()}
    places = {name: f"model-0000{1 + name.startswith('mtp.')}-of-00002.safetensors" for name in arrays}
    for shard in set(places.values()):
        mx.save_safetensors(str(tmp_path / shard), {name: arrays[name] for name in arrays if places[name] == shard})
        files[shard] = (tmp_path / shard).read_bytes()
    hub.publish("Qwen/original", {**files, "model.safetensors.index.json": json.dumps({"weight_map": places}).encode()})
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        result = succeeded(
            hub.run(*GENERATE, "--drafter", "Qwen/original", "--tree-size", "4", "--no-lookup", **variables)
        )
        assert result["tokens_per_pass"] > 1
    assert [name for name in hub.downloads if name.startswith("Qwen/original/model-")] == [
        "Qwen/original/model-00002-of-00002.safetensors"
    ]


@pytest.mark.slow
def test_a_download_cut_halfway(hub):
    hub.cut_short.add(f"{TARGET}/model.safetensors")
    assert_refused(hub.run(*GENERATE), "run this again")
    assert_refused(hub.run(*GENERATE, HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")
    hub.cut_short.clear()
    assert succeeded(hub.run(*GENERATE))["text"] == "!!!!!!"


def test_a_gated_repository(hub):
    hub.gated.add(TARGET)
    assert_refused(hub.run(*GENERATE), "hf auth login")


@pytest.mark.slow
def test_revisions(hub):
    hub.publish(TARGET, files_of(HYBRID), "other")
    assert succeeded(hub.run(*GENERATE, "--revision", "other", "--drafter", "none"))["text"] != "!!!!!!"
    assert_refused(hub.run(*GENERATE, "--revision", "nope"), "no revision 'nope'")


def test_a_model_too_large_is_refused_before_it_is_downloaded(hub):
    hub.publish("someone/huge", files_of(HYBRID))
    hub.listed_size = 10**13
    assert_refused(hub.run("generate", "--model", "someone/huge", "-p", "hello"), "GB of memory")
    assert hub.downloads == []


@pytest.mark.parametrize("arguments", [(), ("--model", "someone/tuned", "--drafter", BUNDLE)], ids=["card", "hub ids"])
def test_a_second_run_does_not_ask_the_hub(hub, predictable, arguments):
    hub.publish("someone/tuned", predictable)
    assert succeeded(hub.run(*GENERATE, *arguments))["weaver"] == BUNDLE
    hub.requests.clear()
    assert succeeded(hub.run(*GENERATE, *arguments))["weaver"] == BUNDLE
    assert hub.requests == []
