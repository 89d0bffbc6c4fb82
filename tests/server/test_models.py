"""A request gets the model that it names, or a 404 with the command that fetches it. It never gets another's reply."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.loading.options import LoadOptions
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.catalog import Catalog, CatalogEntry
from mlx_spec.server.errors import APIError
from mlx_spec.zoo import hub
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.targets import weight_bytes
from tests.support.serving import Server

DEFAULT = CatalogEntry(LoadOptions(name="qwen3.5-9b", adapter_path="mine", trust_remote_code=True, precise=True), 99)
PROMPT = list(range(100, 300))


@pytest.fixture
def catalog(tmp_path, empty_cache, monkeypatch):
    """Return the catalog of a machine that has no model yet, and on which any use of the hub fails the test."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("model_info", "hf_hub_download"):
        monkeypatch.setattr(hub, name, lambda *_, **__: pytest.fail("The hub was asked."))
    monkeypatch.chdir(tmp_path)
    return Catalog(DEFAULT, is_loaded=lambda _: False)


def put_in_hub_cache(folder, hub_id, commit="a" * 40):
    repository = hub.repository_folder(hub_id)
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def refusal(catalog, name):
    with pytest.raises(APIError) as caught:
        catalog.find(name)
    assert (caught.value.status, caught.value.code) == (404, "model_not_found")
    return caught.value.message


def test_agents_names_and_its_own_mean_the_default(catalog, tmp_path):
    (tmp_path / "local").mkdir()
    agents = ("claude-sonnet-4-5", "gpt-5-codex", "anthropic/claude-opus-4", "openai/gpt-4o", "local", "default_model")
    for name in (None, "", *agents, "Qwen3.5-9B", "qwen3.5:9b", "mlx-community/Qwen3.5-9B-4bit"):
        assert catalog.find(name) is DEFAULT


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("smollm2-135m", "smollm2-135m"),
        ("qwen3:8b", "qwen3-8b"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("openai/gpt-oss-20b", "openai/gpt-oss-20b"),
        ("Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-9B"),
        ("/no/such folder", "'/no/such folder'"),
        ("a/b/c", "a/b/c"),
    ],
)
def test_a_model_that_is_not_there_gets_the_command_that_fetches_it(catalog, name, command):
    assert f"`mlx-spec pull {command}`" in refusal(catalog, name)


@pytest.mark.parametrize("name", ["a/\0", "a/\ud800", "a/" * 9999])
def test_a_name_that_no_model_can_have_is_not_looked_up(catalog, name):
    assert "not the name of a model" in refusal(catalog, name)


def test_a_folder_is_served_only_once_the_user_has_used_or_configured_it(catalog, tiny, tmp_path):
    used, configured = (shutil.copytree(tiny(), tmp_path / "owner" / name) for name in ("used", "configured"))
    for name in (str(used), "owner/used", "./owner/../owner/configured"):
        assert "does not have" in refusal(catalog, name)
    load(used)
    (tmp_path / "config/mlx-spec").mkdir(parents=True)
    (tmp_path / "config/mlx-spec/config.toml").write_text(f'[models."{configured}"]\ndrafter = "none"')
    assert [entry.name for entry in catalog.entries()] == [DEFAULT.name, str(used), str(configured)]
    options = catalog.find("owner/configured").options
    assert (options.name, options.drafter, options.precise) == (str(configured), None, True)
    assert (options.adapter_path, options.trust_remote_code) == (None, False)
    shutil.rmtree(used)
    assert "does not have" in refusal(catalog, str(used))
    assert catalog.find(str(configured)).context_length == load(tiny())[0].context_length


def test_a_download_is_served_and_its_quantized_copy_is_preferred(catalog, tiny):
    put_in_hub_cache(tiny(bits=0), "owner/model")
    assert catalog.find("owner/model").options.bits is None
    load("owner/model", bits=8)
    assert catalog.find("owner/model").options.bits == 8
    assert [entry.name for entry in catalog.entries()] == [DEFAULT.name, "owner/model"]


def test_a_zoo_model_runs_without_the_drafter_that_would_have_to_be_downloaded(catalog, tiny, caplog):
    target = all_cards()["qwen3-4b"].target
    put_in_hub_cache(tiny("qwen3"), target.location, target.revision)
    assert catalog.find(target.location).name == "qwen3-4b"
    with hub.without_downloads():
        assert load("qwen3-4b")[0].drafter is None
        with pytest.raises(MlxSpecError, match="never starts a download"):
            load("owner/other")
    assert "mlx-spec pull" in caplog.text


@pytest.mark.parametrize(
    ("given", "seconds"), [(0, 0), (-1, -1), ("300", 300), ("10m", 600), ("1h30m", 5400), ("-1m", -60), ("500ms", 0.5)]
)
def test_keep_alive_takes_ollamas_durations(given, seconds):
    assert TextCompletionBody.parse(json.dumps({"prompt": "a", "keep_alive": given})).keep_alive == seconds


@pytest.mark.parametrize("given", ["soon", "5d", "1.2.3", [5]])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(APIError, match="keep_alive"):
        TextCompletionBody.parse(json.dumps({"prompt": "a", "keep_alive": given}))


def test_three_models_share_memory_for_two_and_their_prefixes_outlive_them(tiny, tmp_path):
    names = [str(tiny(kind, max_position_embeddings=999)) for kind in ("llama", "qwen3", "qwen3_5")]
    expected = {name: generate(*load(name, precise=True), PROMPT, max_tokens=6).strip() for name in names}
    assert len(set(expected.values())) == 3
    budget = sum(weight_bytes(load(name)[0].folder) for name in names) - 1
    flags = ["--precise", "--temp", 0, "--weight-bytes", budget, "--prompt-cache-dir", tmp_path]
    with Server("--model", names[0], *flags) as server:

        def ask(name, **fields):
            status, reply = server.ask("/v1/completions", {"model": name, "prompt": PROMPT, "max_tokens": 6, **fields})
            assert (status, reply["model"], reply["choices"][0]["text"].strip()) == (200, name, expected[name])
            assert server.ask("/health")[1]["loaded_models"] <= 2
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(ask, names * 3))
        listed = {model.id: model for model in server.anthropic_client().models.list()}
        assert next(iter(listed)) == names[0]
        assert [listed[name].max_input_tokens for name in names] == [999] * 3
        assert sum(model.loaded for model in listed.values()) == 2

        for name in names * 2:
            assert ask(name, keep_alive=0) == len(PROMPT) - 1
        deadline = time.monotonic() + 60
        while (health := server.ask("/health")[1])["loaded_models"] or health["memory_bytes"] > budget / 20:
            assert time.monotonic() < deadline, health
            time.sleep(0.01)
        assert health["prompt_cache_bytes"] == 0
