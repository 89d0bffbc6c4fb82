"""What a release stored still opens. e0bae2e wrote most of the samples, and the retired pairs."""

import errno
import json
import os
import shutil
from dataclasses import replace
from hashlib import sha256
from itertools import count
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import Chat, MlxSpecError, draft, generate, load
from mlx_spec.checkpoints.identity import identity, pair_identity
from mlx_spec.cli.main import run
from mlx_spec.generation import kv_calibration
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.metal.records import read_switched_off
from mlx_spec.loading.probe import saved_probe
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.store import PrefixStore
from mlx_spec.prompting.chat_template import user_turn
from mlx_spec.runs.corpus import Corpus
from mlx_spec.runs.migration import upgrade_run
from mlx_spec.runs.run import TrainingJob, TrainingRun, prompts_digest
from mlx_spec.training.data import _read_corpus
from mlx_spec.zoo.cards import CARDS_FOLDER, all_cards
from mlx_spec.zoo.targets import is_on_disk
from mlx_spec.zoo.usage import used_origins
from tests.support.images import QWEN, cases, seeing
from tests.support.models import FIXTURES, HYBRID, QWEN4, assert_close, assert_same_bits, edit_json
from tests.support.requests import new_request

RELEASED = FIXTURES / "released"
RETIRED = {name: CARDS_FOLDER / f"{name}-retired" for name in ("smollm2-360m", "smollm2-135m")}
# What a run that started from each retired pair has in its `run.json`.
RETIRED_DIGESTS = {"smollm2-360m": "efa5014f17bf75bf", "smollm2-135m": "28be6daef3f90612"}
# The samples know their model by a relative path.
OLD_COMMAND = ["train", "--model", "tests/fixtures/target_qwen3_5", "--drafter", "tests/fixtures/dflash"]
OLD_COMMAND += ["--weaver-only", "-m", "6", "--replies", "3"]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_saved_chat(llama):
    chat = Chat(replace(llama[0], name="smollm2-360m"), llama[1])
    chat.load(RELEASED / "chat.json")
    assert chat.messages[0] == {"role": "user", "content": "Name a prime number."}
    assert chat.messages[1]["content"].startswith("A prime number is")


def test_a_saved_chat_with_an_image():
    model, tokenizer = seeing()
    chat = Chat(replace(model, name="vision"), tokenizer, max_tokens=24, enable_thinking=False)
    chat.load(RELEASED / "chat-with-image.json")
    assert chat.send("Say more.").text == cases(QWEN)["second_turn"]["greedy_text"]


def test_a_stored_prefix(tmp_path):
    loaded = load(HYBRID, drafter=FIXTURES / "dflash", precise=True)
    store = PrefixStore(shutil.copytree(RELEASED / "prefixes", tmp_path / "prefixes"), 10**9, "sample")
    prompt = [*range(40, 52), 7, 8]
    request = new_request(*loaded, prompt, max_tokens=9, options={"tree_size": 4})
    responses = list(run_alone(request, PrefixCache(store=store)))
    assert responses[0].stats.cached_tokens == 12
    assert "".join(response.text for response in responses) == generate(*loaded, prompt, max_tokens=9)


def test_a_calibration_of_kv_budget(empty_cache, monkeypatch):
    model, tokenizer = load(HYBRID, drafter=None)
    path = kv_calibration.statistics_path(model)
    path.parent.mkdir(parents=True)
    shutil.copy(RELEASED / "queries.safetensors", path)
    monkeypatch.delattr(kv_calibration, "_measure")
    assert kv_calibration.calibrated_budget(model, tokenizer, 32).calibration == "b56114d236358e60"
    assert generate(model, tokenizer, list(range(140)), max_tokens=4, kv_budget=32)


def test_the_kernel_switches(empty_cache):
    (empty_cache / "kernels").mkdir(parents=True)
    shutil.copy(RELEASED / "switched-off.json", empty_cache / "kernels")
    assert read_switched_off() == {"matmul_4", "top_k"}


def test_the_record_of_a_probe():
    assert saved_probe(RELEASED / "probe-record.json") == 3.7


def test_a_converted_model_is_found_under_its_name(empty_cache, monkeypatch):
    monkeypatch.setattr("mlx_spec.zoo.targets.find_on_disk", lambda *_: None)  # the download was deleted
    assert not is_on_disk(all_cards()["smollm2-360m"])
    folder = shutil.copytree(HYBRID, empty_cache / "models/SmolLM2-360M-Instruct-4bit-6bcaa5691b24")
    (folder / "mlx_spec.json").write_text('{"format_version": 1}')
    assert is_on_disk(all_cards()["smollm2-360m"])


def test_a_quantized_qwen4_opens_with_its_ngram_table_and_its_mtp_head():
    stored = RELEASED / "qwen4-4bit"
    new = load(QWEN4, bits=4, drafter=None)[0].folder
    trees = [draft(load(folder, drafter=folder)[0], list(range(40, 70)), 8) for folder in (stored, new)]
    assert trees[0].tokens == trees[1].tokens
    assert trees[0].logprobs == pytest.approx(trees[1].logprobs, abs=1e-3)


def test_a_run_that_started_from_a_retired_pair_is_resumed_from_it(tmp_path):
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    edit_json(out / "training/run.json", model="smollm2-135m", drafter=RETIRED_DIGESTS["smollm2-135m"])
    arguments = ["--model", "smollm2-135m", "--drafter", "auto", "--weaver-only", "-m", "12", "--out", str(out)]
    assert run(["train", *arguments, "--replies", "2", "--steps", "1"]) == 0
    shutil.rmtree(tmp_path / "run.training")
    model, _ = load("smollm2-135m", weaver=out)
    assert identity(model.drafter_path) == identity(RETIRED["smollm2-135m"])


@pytest.mark.parametrize(
    ("name", "format_version"), [("smollm2-360m", 2), ("smollm2-135m", 2), ("smollm2-135m", 3), ("smollm2-135m", 4)]
)
def test_a_weaver_that_was_trained_on_a_retired_dflash_is_loaded_with_it(tmp_path, name, format_version):
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    retired = RETIRED[name]
    digest = pair_identity(retired, retired) if format_version == 4 else RETIRED_DIGESTS[name]
    edit_json(out / "training/run.json", model=name, drafter=digest, format_version=format_version)
    if format_version == 4:
        (out / "training").rename(tmp_path / "run.training")
    (out / "weaver").mkdir()
    shutil.copy(retired / "weaver.safetensors", out / "weaver")
    before = contents(tmp_path)
    model, _ = load(name, weaver=out)
    assert contents(tmp_path) == before  # So the folder may be read-only.
    assert model.drafter_path == retired
    assert Path(model.weaver) == out


def test_a_run_of_format_2_keeps_its_checkpoint_and_its_replies_and_trains_on(tmp_path, monkeypatch, capsys):
    old = RELEASED / "run-with-checkpoint/training"
    out = tmp_path / "out"
    shutil.copytree(old, out / "training")
    work = tmp_path / "out.training"
    monkeypatch.chdir(FIXTURES.parents[1])
    arguments = [*OLD_COMMAND, "--out", str(out)]

    assert run([*arguments, "--minutes", "0.01"]) == 0
    checkpoint = mx.load(str(old / "checkpoint.safetensors"))
    for name, array in mx.load(str(out / "weaver/weaver.safetensors")).items():
        assert_same_bits(array, checkpoint[f"weaver.{name}"].astype(mx.bfloat16))
    model, tokenizer = load(HYBRID)
    replies = Corpus(work / "corpus", tokenizer, model.vocab_size).replies
    assert len(replies) == 3  # The one that the run lacked was written.
    for path in (old / "replies").iterdir():
        assert replies[path.stem].tokens.tolist() == mx.load(str(path))["tokens"].tolist()
        assert replies[path.stem].length == 6
    states = np.array(mx.load(str(old / "held-out/held-0.safetensors"))["states"].astype(mx.float32))[1:, :-128]
    assert_close(
        mx.load(str(work / "scales.safetensors"))["scales"] * np.sqrt((states**2).mean(axis=0)),
        np.ones(states.shape[1]),
    )
    assert not (work / "replies").exists() and not (work / "held-out").exists()
    assert not (out / "training").exists() and work.stat().st_mode & 0o077 == 0

    capsys.readouterr()
    assert run([*arguments, "--steps", "11"]) == 0
    assert "Resuming at step 10.\nStep 11 " in capsys.readouterr().err


@pytest.mark.parametrize("sample", ["run-3", "run-4", "run-5"])
def test_a_run_of_a_later_format_is_resumed(tmp_path, monkeypatch, capsys, sample):
    shutil.copytree(RELEASED / sample, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(FIXTURES.parents[1])
    arguments = [*OLD_COMMAND, "--steps", "1", "--out", str(tmp_path / "out")]
    (corpus_file,) = tmp_path.glob("**/corpus/*")
    for _ in range(2):
        assert run(arguments) == 0, capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("**/corpus/*")] == [corpus_file.name]  # No reply was written again.
    assert (tmp_path / "out.training/corpus").is_dir()


@pytest.mark.parametrize(
    "flags",
    [
        ["--seed", "1"],
        ["--model", str(HYBRID)],
        ["--drafter", str(FIXTURES / "dflash_legacy")],
        ["--prompts", str(FIXTURES / "README.md")],
    ],
    ids=lambda flags: flags[0],
)
def test_an_earlier_run_that_is_refused_is_left_as_it_was(tmp_path, monkeypatch, capsys, flags):
    out = shutil.copytree(RELEASED / "run-with-checkpoint", tmp_path / "out")
    before = contents(tmp_path)
    monkeypatch.chdir(FIXTURES.parents[1])
    assert run([*OLD_COMMAND, *flags, "--out", str(out)]) == 2
    assert f"holds a run with other {flags[0]}" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_own_disk", [False, True])
def test_a_migration_may_be_interrupted_after_any_change(tmp_path, monkeypatch, is_own_disk):
    model, tokenizer = load(HYBRID, drafter=FIXTURES / "dflash")
    job = TrainingJob("the weights", "the drafter", weaver_only=True, prompts=prompts_digest([]), max_tokens=6)

    def upgrade(folder, last_change=None):
        changes = count()

        def interrupting(change):
            def changed(*paths, **options):
                if is_own_disk and paths[1:] == (folder / "out.training",) and Path(paths[0]).name == "training":
                    raise OSError(errno.EXDEV, "Invalid cross-device link")
                change(*paths, **options)
                if next(changes) == last_change:
                    raise KeyboardInterrupt

            return changed

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, interrupting(getattr(os, name)))
            upgrade_run(TrainingRun(folder / "out", job), model, tokenizer, {"--model": OLD_COMMAND[2]})
        return next(changes)

    def stored(folder):
        work = folder / "out.training"
        corpora = [Corpus(work / name, tokenizer, model.vocab_size).replies for name in ("corpus", "held-out-corpus")]
        replies = [{name: reply.tokens.tolist() for name, reply in corpus.items()} for corpus in corpora]
        return replies, {name: data for name, data in contents(work).items() if "/" not in name and name != "lock"}

    shutil.copytree(RELEASED / "run-with-checkpoint", tmp_path / "whole/out")
    changes = upgrade(tmp_path / "whole")
    assert changes > 8
    for last_change in range(changes):
        folder = tmp_path / str(last_change)
        shutil.copytree(RELEASED / "run-with-checkpoint", folder / "out")
        with pytest.raises(KeyboardInterrupt):
            upgrade(folder, last_change)
        if (folder / "out/training").exists() and (folder / "out.training").exists():
            with pytest.raises(MlxSpecError, match="Rename that"):
                upgrade(folder)
            (folder / "out.training").rename(folder / "renamed")
        upgrade(folder)
        assert stored(folder) == stored(tmp_path / "whole")


@pytest.mark.parametrize(("sample", "lengths"), [("run-with-checkpoint", [5, 5]), ("run-3/out", [4, 5, 5])])
def test_the_replies_of_an_earlier_run_serve_as_a_corpus(sample, lengths):
    reused = _read_corpus(RELEASED / sample, *load(HYBRID), max_tokens=5)
    assert [(reply.name, reply.length) for reply in reused] == [(f"own-{n}", size) for n, size in enumerate(lengths)]


def test_a_quantized_copy_that_was_named_after_its_files_times_is_kept(tiny, empty_cache, monkeypatch):
    source = tiny(bits=0)
    times = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(source.iterdir())]
    name = f"{source.name}-4bit-{sha256(json.dumps(times).encode()).hexdigest()[:12]}"
    load(source, bits=4)[0].folder.rename(empty_cache / "models" / name)
    monkeypatch.delattr("mlx_spec.zoo.convert._convert")
    model, _ = load(source, bits=4)
    assert list((empty_cache / "models").glob("[!.]*")) == [model.folder]


def test_a_record_of_a_used_repository(empty_cache):
    shutil.copytree(RELEASED / "used", empty_cache / "used")
    assert used_origins() == ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]


def test_a_run_whose_prompts_the_release_misread_goes_on_with_them_as_they_are_read_now(tmp_path, monkeypatch, capsys):
    out = shutil.copytree(RELEASED / "run-with-checkpoint", tmp_path / "out")
    misread = [user_turn("prompt,id"), user_turn("Why?,1")]
    edit_json(out / "training/run.json", prompts=sha256(json.dumps(misread).encode()).hexdigest()[:16])
    (tmp_path / "right.csv").write_text("prompt,id\nWhy?,1\n")
    (tmp_path / "wrong.txt").write_text("How?")
    monkeypatch.chdir(FIXTURES.parents[1])
    arguments = [*OLD_COMMAND, "--out", str(out), "--steps", "1"]

    assert run(arguments) == 2
    assert "other --prompts" in capsys.readouterr().err
    assert run([*arguments, "--prompts", str(tmp_path / "wrong.txt"), "--max-disk", "0.0001"]) == 2
    assert run([*arguments, "--prompts", str(tmp_path / "right.csv")]) == 0
    errors = capsys.readouterr().err
    assert "These are not the prompts" in errors and "Resuming at step" in errors
    model, tokenizer = load(HYBRID)
    replies = Corpus(tmp_path / "out.training/corpus", tokenizer, model.vocab_size).replies
    assert set(replies) == {"own-0", "own-1", "given-0"}
    asked = tokenizer.decode(replies["given-0"].tokens[: replies["given-0"].start].tolist())
    assert "Why?" in asked and ",1" not in asked
