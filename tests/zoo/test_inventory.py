"""`pull`, `models` and `rm`, through the real hub client. Sizes are compared with the files themselves."""

import json
import os
import shutil

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _shared_blobs

from mlx_spec import load
from mlx_spec.cli.listing import read_capabilities
from mlx_spec.cli.main import run
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.disk import delete_stored, freed_bytes, stored_bytes
from mlx_spec.zoo.inventory import find_stored
from tests.support.hub import Hub, files_of
from tests.support.models import FIXTURES, HYBRID


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


@pytest.fixture
def hub(tmp_path, tiny):
    with Hub(tmp_path) as hub:
        hub.publish("owner/plain", files_of(tiny(bits=0)))
        yield hub
        hub.shutdown()


@pytest.fixture
def caches(tmp_path, monkeypatch, empty_cache):
    """Have this process use the same caches as the hub's commands."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub", empty_cache


def stored(capsys):
    capsys.readouterr()
    assert run(["models", "--json"]) == 0
    return {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)["stored"]}


def test_a_pulled_model_runs_offline_is_listed_with_its_size_and_is_removed(hub, caches, capsys):
    hub_cache, own_cache = caches
    others = hub_cache / "models--other--program/blobs/weights"
    others.parent.mkdir(parents=True)
    others.write_bytes(b"not ours")
    pulled = hub.run("pull", "owner/plain", "--bits", "4")
    assert pulled.stdout.startswith("Ready: owner/plain on"), pulled.stderr
    assert "mlx-spec chat --model owner/plain --bits 4\n" in pulled.stderr
    assert hub.run("generate", "a", "-m", "2", "--model", "owner/plain", "--bits", "4", HF_HUB_OFFLINE="1").stdout

    (entry,) = stored(capsys).values()
    assert (entry["name"], entry["kind"], entry["context_length"]) == ("owner/plain", "model", 400)
    assert [part["description"] for part in entry["parts"]] == ["download", "4-bit copy"]
    assert entry["bytes"] == bytes_under(hub_cache / "models--owner--plain") + bytes_under(own_cache / "models")

    declined = hub.run("rm", "owner/plain", stdin="")
    assert (declined.returncode, list(stored(capsys))) == (1, ["owner/plain"])
    assert f"free {entry['bytes'] / 1e6:.0f} MB?" in declined.stderr
    assert hub.run("rm", "owner/plain", stdin="y\n").returncode == 0
    assert stored(capsys) == {}
    assert (bytes_under(own_cache / "models"), others.read_bytes()) == (0, b"not ours")
    assert not (hub_cache / "models--owner--plain").exists()


@pytest.mark.slow
def test_a_download_from_which_a_file_was_deleted_is_completed(hub, caches):
    arguments = "generate", "a", "-m", "4", "--model", "owner/plain"
    expected = hub.run(*arguments).stdout
    (snapshot,) = caches[0].glob("models--owner--plain/snapshots/*")
    (snapshot / "model.safetensors").resolve().unlink()  # This is what the error for a damaged file advises.
    (snapshot / "tokenizer.json").unlink()
    again = hub.run(*arguments)
    assert (again.returncode, again.stdout) == (0, expected)


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(hub):
    result = hub.run("pull", "owner/plain", HF_HOME="/dev/null/home")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "set HF_HOME" in result.stderr and "network" not in result.stderr


def test_a_zoo_name_covers_the_target_its_drafters_and_copies_that_a_release_has_made(caches, capsys):
    hub_cache, own_cache = caches
    folders = [
        hub_cache / "models--mlx-community--Qwen3.5-9B-4bit",
        hub_cache / "models--trymirai--Qwen3.5-9B-M",
        own_cache / "models/SmolLM2-360M-Instruct-4bit-6bcaa5691b24",
        own_cache / "models/.partial-SmolLM2-360M-Instruct-8bit-6bcaa5691b24",
    ]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "data").write_bytes(bytes(1000))
    assert {name: entry["bytes"] for name, entry in stored(capsys).items()} == {
        "qwen3.5-9b": 2000,
        "smollm2-360m": 2000,
    }
    assert run(["rm", "Qwen3.5-9B", "--yes"]) == 0
    assert [folder.exists() for folder in folders] == [False, False, True, True]
    assert run(["rm", "smollm2-360m", "smollm2-36m", "--yes"]) == 2
    assert "Did you mean smollm2-360m?" in capsys.readouterr().err
    assert folders[2].exists()


def test_no_two_cards_share_a_repository_that_rm_would_delete():
    owners = {}
    for card in all_cards().values():
        for source in (card.target, *(each for p in card.pairings for each in (p.drafter, p.weaver) if each)):
            assert source.local is not None or owners.setdefault(source.location, card.name) == card.name


def test_the_users_own_folders_are_listed_and_never_deleted(caches, tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(bits=0), tmp_path / "mine")
    drafter = shutil.copytree(FIXTURES / "dflash", tmp_path / "my-drafter")
    before = bytes_under(model), bytes_under(drafter)
    copy = load(model, bits=4)[0].folder
    load(HYBRID, drafter=drafter)
    assert {name: entry["kind"] for name, entry in stored(capsys).items()} == {
        str(model): "model",
        str(HYBRID): "model",
        str(drafter): "drafter",
    }
    assert run(["rm", str(model), "--yes"]) == 0
    assert not copy.exists()
    for name in (model, drafter, tmp_path, ".."):
        assert run(["rm", str(name), "--yes"]) == 2
        assert "never deletes" in capsys.readouterr().err
    assert (bytes_under(model), bytes_under(drafter)) == before


def test_a_link_in_the_cache_is_not_followed(caches, tmp_path):
    (tmp_path / "external").mkdir()
    (tmp_path / "external/weights").write_bytes(b"mine")
    caches[0].mkdir()
    (caches[0] / "models--a--b").symlink_to(tmp_path / "external")
    assert run(["rm", "a/b", "--yes"]) == 0
    assert find_stored("a/b") is None and (tmp_path / "external/weights").exists()


def test_a_file_in_the_hubs_shared_store_is_freed_with_its_last_repository(caches):
    hub_cache, _ = caches
    xet_hash = "ab" * 32
    repositories = [hub_cache / f"models--owner--{name}" for name in ("one", "two")]
    for repository in repositories:
        blob = repository / "blobs/etag"
        blob.parent.mkdir(parents=True)
        blob.write_bytes(bytes(5000))
        _shared_blobs.publish_blob_to_shared_store(
            blob_path=blob, xet_hash=xet_hash, cache_dir=hub_cache, expected_size=5000
        )
    payload = os.path.realpath(blob)
    assert (stored_bytes(repositories[0]), freed_bytes(repositories[0])) == (5000, 0)
    delete_stored(repositories[0])
    assert freed_bytes(repositories[1]) == 5000
    delete_stored(repositories[1])
    assert not os.path.exists(payload)


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("qwen3.5", "qwen3.5-9b"),
        ("qwen3", "qwen3-4b"),
        ("gpt-oss", "gpt-oss-20b"),
        ("gemma-4", "gemma-4-31b"),
        ("smollm3", "smollm3-3b"),
        ("no-tools", "smollm2-360m"),
    ],
)
def test_a_card_says_of_tools_and_thinking_what_the_real_template_shows(family, name, card):
    found = read_capabilities(family(name)[0].folder)
    declared = all_cards()[card].capabilities
    assert (found.tools, found.thinking) == (declared.tools, declared.thinking)


@pytest.mark.slow
def test_a_quantized_copy_loads_without_its_download_and_a_pull_that_fails_says_so(hub, caches, capsys, tiny):
    arguments = "generate", "a", "-m", "4", "--model", "owner/plain", "--bits", "4"
    expected = hub.run(*arguments).stdout
    hub.publish("owner/plain", files_of(tiny("qwen3", bits=0)))
    hub.gated.add("owner/plain")
    failed = hub.run("pull", "owner/plain", "--bits", "4")
    assert (failed.returncode, failed.stdout) == (2, "") and "hf auth login" in failed.stderr

    assert run(["rm", "owner/plain", "--keep-quantized", "--yes"]) == 0
    assert [part["description"] for part in stored(capsys)["owner/plain"]["parts"]] == ["4-bit copy"]
    hub.requests.clear()
    assert (hub.run(*arguments).stdout, hub.requests) == (expected, [])
    assert run(["rm", "owner/plain", "--keep-quantized", "--yes"]) == 2


def download(caches, hub_id):
    folder = caches[0] / f"models--{hub_id.replace('/', '--')}"
    (folder / "blobs").mkdir(parents=True)
    (folder / "blobs/weights").write_bytes(b"weights")
    return folder


def test_rm_spares_a_drafter_that_another_model_uses(caches, capsys, tmp_path, monkeypatch):
    card = all_cards()["qwen3.5-4b"]
    drafter = download(caches, "z-lab/Qwen3.5-4B-DFlash")
    assert list(stored(capsys)) == ["z-lab/Qwen3.5-4B-DFlash"]
    target = download(caches, card.target.location)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "mlx-spec").mkdir()
    (tmp_path / "mlx-spec/config.toml").write_text('[models."me/tuned"]\ndrafter = "z-lab/Qwen3.5-4B-DFlash"\n')
    assert run(["rm", card.name, "--yes"]) == 0
    assert "stays, because me/tuned uses it" in " ".join(capsys.readouterr().err.split())
    assert (target.exists(), drafter.exists()) == (False, True)


def test_rm_deletes_the_shard_with_an_mtp_head_but_not_the_whole_original(caches, capsys):
    card = all_cards()["nemotron-3.5-30b"]
    head = card.pairings[0].drafter
    shards = {"backbone.norm_f.weight": "model-00001-of-00002.safetensors", "mtp.x": "model-00002-of-00002.safetensors"}

    def is_head_listed():
        capsys.readouterr()
        run(["models", "--json"])
        (entry,) = [entry for entry in json.loads(capsys.readouterr().out)["models"] if entry["name"] == card.name]
        return entry["drafters"][0]["on_disk"]

    for more_files, stays in (((), False), (("tokenizer.json", shards["backbone.norm_f.weight"]), True)):
        download(caches, card.target.location)
        snapshot = download(caches, head.location) / "snapshots" / head.revision
        snapshot.mkdir(parents=True)
        shutil.copy(FIXTURES / "target_nemotron_h/config.json", snapshot)
        (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        assert not is_head_listed()
        for name in (shards["mtp.x"], *more_files):
            (snapshot / name).touch()
        assert is_head_listed()
        assert run(["rm", card.name, "--yes"]) == 0
        assert snapshot.exists() == stays


def test_rm_says_what_it_cannot_delete(caches, capsys, tmp_path):
    folder = download(caches, "owner/moved")
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert run(["rm", "owner/moved", "--yes"]) == 0
    out, err = capsys.readouterr()
    assert "apart from those behind a link" in out and str(tmp_path / "elsewhere") in err
    assert run(["rm", "owner/name.", "--yes"]) == 2
