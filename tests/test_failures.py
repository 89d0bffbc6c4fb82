"""A failing disk, damaged files and broken weights give one line, and saving a file harms nothing."""

import pickle
import resource
import shutil
import stat
import subprocess
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_spec import Chat, MlxSpecError, generate, load
from mlx_spec.cli.main import run
from mlx_spec.engine.state import SequenceState
from mlx_spec.errors import NaNError
from mlx_spec.files import atomically
from mlx_spec.generation.scheduler import Scheduler
from tests.support import mac
from tests.support.models import edit_json
from tests.support.requests import new_request
from tests.support.scripted import saying


def one_line(capsys, *arguments):
    status = run([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    assert (status, out.strip(), err.count("\n")) == (2, "", 1), err
    return err


def test_a_save_keeps_the_mode_and_the_link(llama, tmp_path):
    chat = Chat(*llama, system="secret")
    real = tmp_path / ("é" * 125)
    real.touch()
    (tmp_path / "link.json").symlink_to(real)
    for mode in (0o600, 0o664):
        real.chmod(mode)
        chat.save(tmp_path / "link.json")
        assert stat.S_IMODE(real.stat().st_mode) == mode
    assert (tmp_path / "link.json").is_symlink() and "secret" in real.read_text()
    assert len(list(tmp_path.iterdir())) == 2


def test_two_writers_have_a_temporary_file_each(tmp_path):
    with atomically(tmp_path / "file") as slow:
        slow.write_text("slow")
        with atomically(tmp_path / "file") as quick:
            quick.write_text("quick")
        assert (tmp_path / "file").read_text() == "quick"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


@pytest.mark.parametrize("path", ["x" * 300, "/dev/null/chat.json", "a\0b", "/"])
def test_a_path_that_cannot_be_used(llama, path):
    for action in (Chat(*llama).save, Chat(*llama).load, load):
        with pytest.raises(MlxSpecError):
            action(path)


def test_a_saved_chat_without_a_version_is_called_damaged(llama, tmp_path):
    Chat(*llama).save(tmp_path / "chat.json")
    edit_json(tmp_path / "chat.json", format_version=None)
    with pytest.raises(MlxSpecError, match="damaged"):
        Chat(*llama).load(tmp_path / "chat.json")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_deleting_a_damaged_file_of_a_quantized_copy_repairs_it(tiny, empty_cache, name):
    model, tokenizer = load(tiny(bits=0), bits=4)
    expected = generate(model, tokenizer, "a", max_tokens=4)
    (model.folder / name).write_bytes((model.folder / name).read_bytes()[:-9])
    if name != "tokenizer.json":  # That one is copied from the original again by itself.
        with pytest.raises(MlxSpecError, match=f"{name} is damaged.*Delete it"):
            load(tiny(bits=0), bits=4)
        (model.folder / name).unlink()
    assert generate(*load(tiny(bits=0), bits=4), "a", max_tokens=4) == expected


def test_the_advice_for_a_damaged_training_run_works(tiny, tmp_path, capsys):
    train = ["train", "--model", str(tiny()), "--replies", "3", "--steps", "1", "-m", "6", "--out"]
    assert run([*train, str(tmp_path / "old")]) == 0
    capsys.readouterr()
    for damage in (lambda path: path.write_text("{"), Path.unlink):
        damage(tmp_path / "old.training/run.json")
        assert f"--corpus {tmp_path / 'old'} " in one_line(capsys, *train, tmp_path / "old")
    assert run([*train, str(tmp_path / "new\x1b[2J"), "--corpus", str(tmp_path / "old")]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": "big"},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 0},
        {"rms_norm_eps": "x"},
        {"max_position_embeddings": "x"},
        {"rope_scaling": "yarn"},
        {"quantization": 4},
        {"eos_token_id": "end"},
        {"text_config": 3},
        {"vocab_size": 0},
    ],
    ids=str,
)
def test_a_config_with_a_wrong_value(tiny, tmp_path, capsys, kind, changes):
    folder = shutil.copytree(tiny(kind), tmp_path / "edited")
    edit_json(folder / "config.json", **changes)
    error = one_line(capsys, "generate", "-p", "a", "-m", 2, "--model", folder)
    assert str(folder) in error or "mlx-lm's code for this model fails" in error


@pytest.mark.parametrize(
    "flags",
    [
        ("--model", "~no-such-user/x"),
        ("--drafter", "x" * 300),
        ("--weaver", "~no-such-user"),
        ("--adapter-path", "x" * 300),
        ("--json-schema", "~s.json"),
        ("--json-schema", '{"$ref": "#"}'),
        ("--chat-template-args", '{"messages": 1}'),
        ("--chat-template-args", '{"tokenize": false}'),
        ("--chat-template", "{{ 1 / 0 }}"),
        ("--chat-template", "{{ messages[9].a.b }}"),
    ],
    ids=lambda flags: " ".join(flags)[:40],
)
def test_a_flag_with_a_strange_value(tiny, capsys, flags):
    assert one_line(capsys, "generate", "-p", "a", "--model", tiny(), *flags).startswith("Error: ")


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("llama", "model.layers.0.input_layernorm.weight"),
        ("llama", "model.layers.1.mlp.up_proj.scales"),
        ("llama", "lm_head.scales"),
        ("qwen3_5", "language_model.model.norm.weight"),
        ("gemma2", "model.norm.weight"),
    ],
)
@pytest.mark.parametrize(
    "flags", [(), ("--temp", 1, "--top-p", 0.9), ("--json-schema", '{"type": "integer"}')], ids=str
)
def test_weights_that_give_nan(tiny, tmp_path, capsys, kind, tensor, flags):
    folder = shutil.copytree(tiny(kind), tmp_path / "model")
    weights = mx.load(str(tiny(kind) / "model.safetensors"))
    mx.save_safetensors(str(folder / "model.safetensors"), {**weights, tensor: weights[tensor] * mx.nan})
    assert "NaN" in one_line(capsys, "generate", "-p", "a", "-m", 9, "--model", folder, *flags)


def test_the_error_about_nan_can_be_sent_to_another_process():
    error = pickle.loads(pickle.dumps(NaNError()))
    assert isinstance(error, NaNError)
    assert str(error).startswith("The model's output is NaN")


def test_a_huge_temperature_samples_uniformly(llama):
    assert generate(*llama, "a", max_tokens=9, temperature=1e39, seed=1) == generate(
        *llama, "a", max_tokens=9, temperature=1e9, seed=1
    )


def test_a_banned_token_is_not_blamed_on_the_schema(llama):
    (bracket,) = llama[1].encode("[", add_special_tokens=False)
    banned = {token: -mx.inf for text, token in llama[1].get_vocab().items() if "[" in text}
    assert bracket in banned
    with pytest.raises(MlxSpecError, match="logit_bias"):
        generate(*llama, "a", json_schema={"type": "array"}, logit_bias=banned)


@pytest.mark.parametrize(
    ("redirection", "status", "words"), [("<&-", 0, "tok/s"), (">&-", 2, "closed"), (">/dev/full", 2, "No space")]
)
def test_a_standard_stream_that_is_closed_or_full(tiny, redirection, status, words):
    if "/dev/full" in redirection and not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    command = [*mac.command(), "generate", "a", "-m", "2", "--model", tiny(), "--drafter", "none"]
    result = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True, text=True, input=""
    )
    assert (result.returncode, words in result.stderr.splitlines()[0]) == (status, True), result.stderr
    assert status == 0 or result.stderr.count("\n") == 1


def test_a_full_disk_in_a_conversion(tiny, empty_cache, capsys):
    folder = tiny(bits=0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # Python ignores SIGXFSZ, so a write fails.
    try:
        with pytest.raises(MlxSpecError, match=r"Cannot write .*Make room"):
            load(folder, bits=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path for path in (empty_cache / "models").iterdir() if path.is_dir()] == []


def test_a_cache_that_cannot_be_compressed_ends_only_its_own_request(llama, monkeypatch):
    expected = generate(*llama, "b", max_tokens=9)
    compress = SequenceState._compress
    monkeypatch.setattr(
        SequenceState, "_compress", lambda state, mrope: 1 / 0 if state.tokens[:2] == [7, 7] else compress(state, mrope)
    )
    failing = new_request(*llama, [7, 7], max_tokens=9)
    other = new_request(*llama, "b", max_tokens=9)
    scheduler = Scheduler(llama[0], max_running=2, max_prefilling=2)
    scheduler.add(failing)
    scheduler.add(other)
    text = ""
    while not other.is_finished:
        text += "".join(response.text for request, response in scheduler.step() if request is other)
    assert (text, type(failing.sequence.error)) == (expected, ZeroDivisionError)


def test_a_script_that_treats_the_model_as_a_module_is_told_what_to_use(llama):
    with pytest.raises(AttributeError, match=r"mlx_lm\.load"):
        _ = llama[0].layers
    with pytest.raises(TypeError, match=r"mlx_lm\.load"):
        llama[0](mx.array([[1]]))


def test_a_tokenizer_whose_config_is_gone(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny("gemma2"), tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    assert "tokenizer files" in one_line(capsys, "generate", "-p", "a", "--model", folder)


def test_a_schema_with_many_optional_properties_is_followed_and_an_endless_one_is_explained(llama):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(1500)}}
    assert generate(*llama, "a", json_schema=schema, **saying(llama[1], '{"p7": null}')) == '{"p7": null}'
    with pytest.raises(MlxSpecError, match="no JSON value satisfies it"):
        generate(*llama, "a", json_schema={"$ref": "#"})
