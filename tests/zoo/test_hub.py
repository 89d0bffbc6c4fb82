"""Tests which copy of a repository is used, with the real hub client and a stand-in for the hub."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, snapshot_download
from mlx_lm import utils as mlx_lm_utils
from safetensors.numpy import save

from mlx_spec import MlxSpecError, load
from mlx_spec.checkpoints.drafters import DRAFTER_FILES, WEAVER_FILES
from mlx_spec.cli.main import run
from mlx_spec.zoo import machine
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.hub import INDEX_FILE, MODEL_FILES, Source, fetch, find_on_disk
from mlx_spec.zoo.targets import locate_target
from tests.support.hub import Hub

NAME = "someone/model"
OLD = "1" * 40
NEW = "2" * 40


def files(text):
    return {"config.json": b"{}", "model.safetensors": text.encode()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub has published a new revision since the old one was downloaded."""
    with Hub(tmp_path) as hub:
        endpoint = hub.environment()["HF_ENDPOINT"]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        hub.publish(NAME, files("old"), "main", OLD)
        assert weights(Source(NAME)) == "old"
        assert hub.downloads
        hub.publish(NAME, files("new"), "main", NEW)
        yield hub
        hub.shutdown()


def weights(source):
    return (fetch(source, MODEL_FILES) / "model.safetensors").read_text()


NEEDED = ["tokenizer.json", "preprocessor_config.json", "processor_config.json", "tokenizer-compat/chat_template.jinja"]
OTHERS = ["original/tokenizer.model", "spiece.model", "results.jsonl", "adapter/config.json", "README.md"]


def download_as_released(name):
    patterns = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
    snapshot_download(name, allow_patterns=patterns, ignore_patterns=["adapter/*"])


@pytest.mark.parametrize(
    "download", [mlx_lm_utils._download, pytest.param(download_as_released, marks=pytest.mark.slow)]
)
def test_the_download_of_mlx_lm_or_of_an_earlier_release_is_complete_offline(hub, monkeypatch, download):
    hub.publish("someone/other", files("whole") | {name: name.encode() for name in NEEDED + OTHERS})
    download("someone/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = fetch(Source("someone/other"), MODEL_FILES)
    assert all((folder / name).exists() for name in NEEDED)


def test_our_download_is_complete_for_mlx_lm_offline(hub, monkeypatch):
    matched = [pattern.replace("*", "x") for pattern in mlx_lm_utils.DEFAULT_ALLOW_PATTERNS]
    hub.publish("someone/other", files("whole") | {name: name.encode() for name in NEEDED + OTHERS + matched})
    folder = fetch(Source("someone/other"), MODEL_FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mlx_lm_utils._download("someone/other") == folder


@pytest.mark.parametrize("is_newest", [True, False])
def test_a_cards_commit_serves_mlx_lm_offline_only_if_it_is_main(hub, monkeypatch, is_newest):
    hub.publish("someone/other", files("newer"))
    hub.publish("someone/other", files("pinned"), "c" * 40, *["main"] * is_newest)
    folder = fetch(Source("someone/other", "c" * 40), MODEL_FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with nullcontext() if is_newest else pytest.raises(OSError):
        assert mlx_lm_utils._download("someone/other") == folder


@pytest.mark.slow
def test_a_copy_that_lacks_its_only_tokenizer_is_not_complete(hub):
    hub.publish("someone/other", files("whole") | {"spiece.model": b"pieces"})
    mlx_lm_utils._download("someone/other")
    assert find_on_disk(Source("someone/other"), MODEL_FILES) is None


def test_a_copy_on_disk_is_updated_only_when_a_branch_is_named(hub):
    hub.requests.clear()
    assert weights(Source(NAME)) == "old"
    assert hub.requests == []
    assert weights(Source(NAME, "main")) == "new"
    assert weights(Source(NAME)) == "new"


@pytest.mark.parametrize(
    ("patterns", "folder"),
    [(DRAFTER_FILES, ""), (DRAFTER_FILES, "drafter"), (MODEL_FILES, ""), ((*DRAFTER_FILES, *WEAVER_FILES), "")],
    ids=["drafter", "subfolder", "model", "weaver"],
)
def test_an_adapters_weights_and_a_training_state_are_never_downloaded(hub, patterns, folder):
    prefix = f"{folder}/" if folder else ""
    wanted = ["config.json", "model.safetensors"]
    unwanted = ["training_state.pt", "adapter/model.safetensors", "adapter/heads.pth"]
    hub.publish("someone/jetspec", {prefix + name: name.encode() for name in wanted + unwanted})
    hub.downloads.clear()
    source = Source("someone/jetspec", path=folder)
    path = fetch(source, patterns)
    assert sorted(hub.downloads) == [f"someone/jetspec/{prefix}{name}" for name in wanted]
    hub.requests.clear()
    assert fetch(source, patterns) == path
    assert hub.requests == []


def test_weights_in_pytorchs_own_format_are_downloaded_once(hub):
    hub.publish("someone/eagle", {"config.json": b"{}", "pytorch_model.bin": b"weights"})
    patterns = ("config.json", "model*.safetensors", "pytorch_model.bin")
    path = fetch(Source("someone/eagle"), patterns)
    assert (path / "pytorch_model.bin").read_text() == "weights"
    hub.requests.clear()
    assert fetch(Source("someone/eagle"), patterns) == path
    assert hub.requests == []


def test_an_update_that_fails_leaves_the_old_copy_in_use(hub, caplog):
    hub.gated.add(NAME)  # The listing is still public, so the client moves the branch.
    assert weights(Source(NAME, "main")) == "old"
    hub.repositories.clear()
    assert weights(Source(NAME)) == "old"
    assert "could not be updated" in caplog.text


def test_only_a_cards_drafter_may_fall_back_from_its_commit(hub):
    hub.repositories.clear()
    pinned = Source(NAME, NEW)
    assert weights(replace(pinned, is_revision_required=False)) == "old"
    with pytest.raises(MlxSpecError, match="does not offer it"):
        weights(pinned)


def test_another_branch_never_stands_in_for_main(hub):
    hub.publish("someone/other", files("8 bits"), "8bit")
    assert weights(Source("someone/other", "8bit")) == "8 bits"
    hub.repositories.clear()
    with pytest.raises(MlxSpecError, match="does not offer it"):
        weights(Source("someone/other"))


def test_an_ngram_table_does_not_count_as_memory(hub, monkeypatch):
    table = "model.layers.0.ple.ple_embedding.ngram_embedding.shards"
    sizes = [{"a.weight": 10_000}, {"b.weight": 10_000, f"{table}.0.weight": 50_000}, {f"{table}.1.weight": 50_000}]
    shards = {f"model-0000{number}-of-00003.safetensors": shard for number, shard in enumerate(sizes, 1)}
    index = {"weight_map": {name: file for file, shard in shards.items() for name in shard}}
    published = {"config.json": b"{}", INDEX_FILE: json.dumps(index).encode()}
    for file, shard in shards.items():
        published[file] = save({name: np.zeros(size, np.uint8) for name, size in shard.items()})
    hub.publish("someone/with-table", published)

    def locate(name, memory):
        monkeypatch.setattr(machine, "memory_bytes", lambda: memory)
        return locate_target(name, None, None, False).folder

    hub.downloads.clear()
    with pytest.raises(MlxSpecError, match="GB of memory"):
        locate("someone/with-table", 9_000)
    assert hub.downloads == [f"someone/with-table/{INDEX_FILE}"]
    folder = locate("someone/with-table", 21_000)
    assert locate(str(folder), 21_000) == folder
    with pytest.raises(MlxSpecError, match="GB of memory"):
        locate(str(folder), 19_000)


@pytest.mark.parametrize("name", ["Kimi-K2.5", "moonshotai/Kimi-K2.5"])
def test_what_a_card_needs_is_asked_for_before_any_download(hub, monkeypatch, capsys, name):
    card = all_cards()["kimi-k2.5"]
    monkeypatch.setattr(machine, "memory_bytes", lambda: 10**13)
    monkeypatch.setitem(all_cards(), card.name, replace(card, packages=("NumPy", "an-absent-package")))
    hub.requests.clear()
    assert run(["pull", name]) == 2
    error = capsys.readouterr().err
    assert "`pip install an-absent-package`" in error and "--trust-remote-code" in error
    with pytest.raises(MlxSpecError, match=r"needs an-absent-package\..*uv tool install`\.$"):
        load(name, trust_remote_code=True)
    assert hub.requests == []

    monkeypatch.setitem(all_cards(), card.name, replace(card, packages=("NumPy",)))
    for permission in ({"trust_remote_code": True}, {"tokenizer_config": {"trust_remote_code": True}}):
        with pytest.raises(MlxSpecError, match="the hub does not offer it"):
            load(name, **permission)
