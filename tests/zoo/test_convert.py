import shutil

import mlx.core as mx
import mlx_lm
import pytest

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.zoo import convert
from tests.support.models import FIXTURES, assert_same_bits, change_weights, edit_json


@pytest.fixture
def source(tiny, tmp_path, empty_cache):
    return shutil.copytree(tiny(bits=0), tmp_path / "model")


@pytest.mark.parametrize(("kind", "bits"), [("llama", 4), ("llama", 8), ("qwen3_5_moe", 4)])
def test_the_result_is_that_of_mlx_lms_convert(tiny, tmp_path, kind, bits):
    model, tokenizer = load(tiny(kind, bits=0), bits=bits)
    mlx_lm_folder = tmp_path / "converted"
    mlx_lm.convert(str(tiny(kind, bits=0)), str(mlx_lm_folder), quantize=True, q_bits=bits)
    ours = mx.load(str(model.folder / "model.safetensors"))
    theirs = mx.load(str(mlx_lm_folder / "model.safetensors"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_same_bits(ours[name], theirs[name])
    assert generate(model, tokenizer, "a", max_tokens=9) == generate(*load(mlx_lm_folder), "a", max_tokens=9)


def test_a_model_is_converted_once_until_the_source_changes(source, monkeypatch):
    folder = load(source, bits=4)[0].folder
    with monkeypatch.context() as patch:
        patch.delattr(convert, "_convert")
        assert load(source, bits=4)[0].folder == folder
    edit_json(source / "config.json", rope_theta=50.0)
    assert load(source, bits=4)[0].folder != folder


def test_a_killed_conversion_does_not_break_the_next(source):
    folder = load(source, bits=4)[0].folder
    partial = folder.rename(folder.with_name(f".partial-{folder.name}"))
    (partial / "model.safetensors").write_bytes(b"half")
    assert load(source, bits=4)[0].folder == folder
    assert not partial.exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_of_a_model_is_named(source, file):
    (source / file).write_bytes((source / file).read_bytes()[:-5])
    with pytest.raises(MlxSpecError, match=f"{file} is damaged"):
        load(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "unheard"}, "unheard"), ({"intermediate_size": 64}, "shape"), ({"model_file": "x.py"}, "custom")],
)
def test_a_model_that_mlx_lm_refuses(source, changes, message):
    edit_json(source / "config.json", **changes)
    with pytest.raises(MlxSpecError, match=message):
        load(source)


def test_names_and_options_that_make_no_sense_are_refused(tiny, tmp_path):
    for name, options, message in [
        ("smollm2-360", {}, "Did you mean smollm2-360m"),
        ("./no/such/folder", {}, "There is no"),
        (tmp_path, {}, "no config.json"),
        (tiny() / "config.json", {}, "no config.json"),
        (FIXTURES / "dflash", {}, "is a drafter"),
        (tiny(), {"bits": 8}, "already quantized"),
        (tiny(), {"bits": 5}, "4 or 8"),
        (tiny(), {"revision": "main"}, "no revision"),
        (tiny(), {"backend": "cuda"}, "Unknown backend"),
        ("qwen3.5-9b", {"bits": 8}, "4-bit model"),
        ("", {}, "must be a name"),
    ]:
        with pytest.raises(MlxSpecError, match=message):
            load(name, **options)


def test_a_copy_follows_the_content_of_its_source(source, empty_cache, tmp_path):
    first = load(source, bits=4)[0].folder
    for name in (".DS_Store", "README.md", "._model.safetensors"):
        (source / name).write_text("Not a part of the model")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    model, tokenizer = load(shutil.copytree(source, tmp_path / "other name"), bits=4)
    assert (model.folder, tokenizer.chat_template) == (first, "{{ messages[0].content }}!")
    change_weights(source)
    second = load(source, bits=4)[0].folder
    assert list(empty_cache.glob("models/[!.]*")) == [second] != [first]


def test_an_edit_of_any_one_row_gets_a_new_copy(source):
    path = str(source / "model.safetensors")
    weights = mx.load(path)
    mx.eval(weights)
    folders = {load(source, bits=4)[0].folder}
    for row in (50, 230, 420):
        weights["model.embed_tokens.weight"][row] += 1
        mx.save_safetensors(path, weights, {"format": "mlx"})
        folders.add(load(source, bits=4)[0].folder)
    assert len(folders) == 4
