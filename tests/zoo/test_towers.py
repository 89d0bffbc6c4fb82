"""A quantized copy keeps its vision tower, and a copy from an earlier release is given it."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import pytest
from huggingface_hub import constants

from mlx_spec import MlxSpecError
from mlx_spec.checkpoints.identity import identity, whole_identity
from mlx_spec.checkpoints.tower import TOWER_FILE
from mlx_spec.files import read_json
from mlx_spec.zoo.convert import RECORD_FILE, is_converted, lacks_tower, restore_tower
from mlx_spec.zoo.targets import locate_target, weight_bytes
from tests.support.models import FIXTURES, assert_same_bits, edit_json

pytestmark = pytest.mark.usefixtures("empty_cache")
COMMIT = "a" * 40


def original(name, folder):
    return shutil.copytree(FIXTURES / name, folder, ignore=shutil.ignore_patterns("expected.*", "images"))


def quantize(name, revision=None):
    return locate_target(str(name), revision, 4, trust_remote_code=False).folder


def tower_of(folder):
    return {name: array for name, array in mx.load(str(folder / "model.safetensors")).items() if "vis" in name}


def assert_has_the_tower(copy, source):
    kept = mx.load(str(copy / TOWER_FILE))
    assert kept.keys() == tower_of(source).keys()
    for name, array in tower_of(source).items():
        assert_same_bits(kept[name], array)
    assert read_json(copy / "config.json")["vision_config"] == read_json(source / "config.json")["vision_config"]
    assert is_converted(copy)
    assert not lacks_tower(copy)


def as_an_earlier_release_made_it(copy):
    (copy / TOWER_FILE).unlink()
    config = read_json(copy / "config.json")
    del config["vision_config"]
    (copy / "config.json").write_text(json.dumps(config))
    record = read_json(copy / RECORD_FILE)
    del record["keeps_tower"]
    record["files"].remove(TOWER_FILE)
    (copy / RECORD_FILE).write_text(json.dumps(record))
    assert lacks_tower(copy)
    return copy


@pytest.mark.parametrize("name", ["vision_qwen3_5", "vision_gemma4_shared_kv", "vision_qwen4"])
def test_a_copy_keeps_the_tower_apart_from_the_weights_for_text(name, tmp_path):
    source = original(name, tmp_path / "model")
    copy = quantize(source)
    assert_has_the_tower(copy, source)
    assert tower_of(copy) == {}
    if name != "vision_qwen4":  # mlx-lm does not have that model.
        model, _ = mlx_lm.utils.load_model(copy)
        assert model(mx.array([[1]])).shape == (1, 1, 512)


def test_the_tower_does_not_count_as_memory():
    folder = FIXTURES / "vision_gemma4"
    tower_bytes = sum(array.nbytes for array in tower_of(folder).values())
    assert weight_bytes(folder) == (folder / "model.safetensors").stat().st_size - tower_bytes


def test_an_earlier_copy_is_given_its_tower_and_keeps_its_identity(tmp_path):
    source = original("vision_gemma4_shared_kv", tmp_path / "model")
    copy = as_an_earlier_release_made_it(quantize(source))
    before = identity(copy)
    every_byte = whole_identity(copy)
    restore_tower(copy)
    assert_has_the_tower(copy, source)
    assert identity(copy) == before
    assert whole_identity(copy) != every_byte  # A stored prefix depends on the tower.


def test_an_original_that_has_changed_gives_no_tower(tmp_path):
    source = original("vision_gemma4_shared_kv", tmp_path / "model")
    copy = as_an_earlier_release_made_it(quantize(source))
    edit_json(source / "config.json", eos_token_id=3)
    with pytest.raises(MlxSpecError, match=f"Put the original back at {source}"):
        restore_tower(copy)
    assert lacks_tower(copy)


def test_the_tower_of_a_download_comes_from_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    source = original("vision_gemma4_shared_kv", tmp_path / "hub/models--owner--model/snapshots" / COMMIT)
    copy = as_an_earlier_release_made_it(quantize("owner/model", COMMIT))
    aside = source.rename(tmp_path / "aside")
    with pytest.raises(MlxSpecError, match="`mlx-spec rm owner/model`"):
        restore_tower(copy)
    aside.rename(source)
    restore_tower(copy)
    assert_has_the_tower(copy, source)


def test_other_folders_lack_no_tower(tmp_path):
    source = original("vision_gemma4_shared_kv", tmp_path / "model")
    edit_json(source / "config.json", vision_config=None)
    for folder in (FIXTURES / "vision_gemma4", FIXTURES / "released/qwen4-4bit", quantize(source)):
        assert not lacks_tower(folder)
        restore_tower(folder)
        assert not (folder / TOWER_FILE).exists()
