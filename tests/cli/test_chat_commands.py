"""The chat's commands and --resume. The conversation is read back from the file that the chat keeps."""

import io
import json
import os
import shutil
import signal
import stat
import sys
import threading
import weakref
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec import Chat, load
from mlx_spec.cli.main import run
from mlx_spec.cli.output.terminal import printable
from mlx_spec.cli.repl import commands, line_editor, loop, state
from mlx_spec.generation import scheduler
from mlx_spec.loading import pool
from tests.support.models import FIXTURES


@pytest.fixture
def chat(command, empty_cache):
    def chat(*lines, flags=()):
        status, out, err = command("chat", "-m", 4, "--temp", 0, *flags, stdin="\n".join(lines))
        assert status == 0, err
        return out, err

    return chat


def questions_in(path):
    return [message["content"] for message in json.loads(path.read_text())["messages"] if message["role"] == "user"]


@pytest.fixture
def stored(empty_cache):
    """Give the conversations' files, the latest last."""
    return lambda: sorted(empty_cache.glob("chats/*"), key=lambda path: path.stat().st_mtime_ns)


@pytest.fixture
def questions(stored):
    return lambda: questions_in(stored()[-1])


def test_no_chat_replaces_another_and_resume_takes_the_latest(chat, stored, tmp_path):
    chat("one", f"/save {tmp_path}/a.json", "/clear", "two", f"/load {tmp_path}/a.json", "three")
    chat("four")
    chat("five", flags=["--resume"])
    assert sorted(map(questions_in, stored())) == [["four", "five"], ["one"], ["one", "three"], ["two"]]


def test_the_chat_that_is_left_last_is_resumed(chat, questions, monkeypatch):
    def lines_of_first_chat(_):
        def lines():
            yield "first"
            monkeypatch.setattr(loop, "line_reader", line_reader)
            chat("second")

        return partial(next, lines(), None)

    line_reader = loop.line_reader
    monkeypatch.setattr(loop, "line_reader", lines_of_first_chat)
    chat()
    chat("again", flags=["--resume"])
    assert questions() == ["first", "again"]


def test_save_replaces_only_its_own_conversation(chat, tmp_path):
    path = tmp_path / "work.json"
    chat("one", f"/save {path}", "/undo", "two", f"/save {path}")
    assert (questions_in(path), stat.S_IMODE(path.stat().st_mode)) == (["two"], 0o600)
    for lines in ([], ["other"], [f"/load {path}", "/clear", "other"]):
        assert "holds another conversation" in chat(*lines, f"/save {path}")[1]
        assert questions_in(path) == ["two"]
    chat(f"/load {path}", "/system Be brief.", "three", f"/save {path}")
    assert questions_in(path) == ["two", "three"]


def test_the_config_file_switches_the_history_off(chat, empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "mlx-spec").mkdir()
    (tmp_path / "mlx-spec/config.toml").write_text("history = false\n")
    chat("secret")
    line_editor._history().store_string("secret")
    assert not any(b"secret" in path.read_bytes() for path in empty_cache.rglob("*") if path.is_file())


def test_what_a_killed_chat_has_left_half_written_is_deleted(chat, empty_cache):
    (empty_cache / "chats").mkdir(parents=True)
    leftovers = [empty_cache / name for name in ("chats/.partial-1-a.json", ".partial-1-last-chat.json")]
    for path in leftovers:
        path.touch()
        os.utime(path, (0, 0))
    chat("one")
    assert not any(path.exists() for path in leftovers)


def test_undo_takes_back_a_turn_a_file_and_a_clear(chat, questions, tmp_path):
    (tmp_path / "my notes.txt").write_text("text\n")
    dropped = str(tmp_path / "my notes.txt").replace(" ", "\\ ")
    chat(
        "one",
        "two",
        "/undo",
        "/clear",
        "/undo",
        f"/file {dropped}",
        "/undo",
        f"/file '{tmp_path}/my notes.txt'",
        "three",
        "/bye",
        "four",
    )
    assert questions() == ["one", "my notes.txt:\n```\ntext\n```\n\nthree"]


def test_a_file_that_cannot_fit_is_not_attached(chat, questions, tmp_path):
    (tmp_path / "long.txt").write_text("X" * 500)
    assert "context length is 400" in chat(f"/file {tmp_path}/long.txt", "one")[1]
    assert questions() == ["one"]


def test_set_changes_the_next_reply(chat, llama):
    expected = Chat(*llama).send("Hi", max_tokens=7, temperature=1.5, top_k=5, top_p=1, seed=2).text
    lines = "/set temperature 1.5", "/set top-k=5", "/set max_tokens 7", "/set top_p 1", "/set seed 2"
    out, err = chat(*lines, "/set min_p 0.9", "/set min_p default", "/set top_k many", "/set tempreture 1", "Hi")
    assert out == printable(expected) + "\n"
    assert "top_k must be a whole number" in err and "Did you mean temperature?" in err


def test_think_switches_the_reasoning(chat, reciter):
    _, err = chat("/think off", "one", "/think", "two", flags=("--model", reciter))
    without, _, thinking = err.partition("Thinking is on.")
    assert "Thinking Process" not in without and "Thinking Process" in thinking
    assert "no switch" in chat("/think on")[1]


def test_model_frees_the_old_model_first_and_keeps_the_conversation(chat, llama, tiny, tmp_path, monkeypatch):
    other = tiny("qwen3")
    damaged = shutil.copytree(other, tmp_path / "damaged")
    (damaged / "tokenizer.json").write_text("{")
    first = Chat(*llama)
    replies = [first.send("one", max_tokens=4).text]
    second = Chat(*load(other))
    second.messages = first.messages
    replies += [second.send(text, max_tokens=4).text for text in ("two", "three")]

    used = []
    use = state.ChatState._use
    open_target = pool.open_target

    def open_when_freed(*arguments):
        assert [model() for model in used] == [None] * len(used)
        return open_target(*arguments)

    def record_use(self, model, *arguments):
        used.append(weakref.ref(model.target))
        use(self, model, *arguments)

    monkeypatch.setattr(pool, "open_target", open_when_freed)
    monkeypatch.setattr(state.ChatState, "_use", record_use)
    out, err = chat("one", f"/model {other}", "two", "/model no-such-model", f"/model {damaged}", "three")
    assert out == printable("\n".join(replies)) + "\n"
    assert (err.count("\nError:"), len(used)) == (2, 3)


def test_resume_goes_on_with_the_same_model_from_a_private_file(chat, tiny, stored, monkeypatch, capsys):
    reference = Chat(*load(tiny(bits=0), bits=4), system="Be brief")
    reference.send("one", max_tokens=4)
    monkeypatch.chdir(tiny(bits=0).parent)
    chat("one", "/clear", flags=("--model", tiny(bits=0).name, "--bits", 4, "--system-prompt", "Be brief"))
    assert stat.S_IMODE(stored()[-1].stat().st_mode) == 0o600
    monkeypatch.chdir("/")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"two"))))
    assert run(["chat", "--resume", "-m", "4", "--temp", "0"]) == 0
    out, err = capsys.readouterr()
    assert out == printable(reference.send("two", max_tokens=4).text) + "\n"
    assert "User: one" in err and "not quantized" not in err


def test_the_stored_sample_is_resumed(chat, questions, empty_cache):
    empty_cache.mkdir(parents=True)
    shutil.copy(FIXTURES / "released/last-chat.json", empty_cache)
    chat("two", flags=["--resume"])
    assert questions() == ["Name a prime number.", "two"]


def test_resume_without_a_conversation(command, empty_cache):
    assert "no earlier conversation" in command("chat", "--resume")[2]


def test_a_chat_that_cannot_be_saved_goes_on_and_says_so_once(chat, empty_cache):
    empty_cache.mkdir(parents=True)
    (empty_cache / "chats").touch()
    _, err = chat("one", "two")
    assert (err.count("tok/s"), err.count("cannot be resumed")) == (2, 1)


ARGUMENTS = st.sampled_from(
    ["~x.json", "x" * 300, "/dev/null/a", "/", "'", '""', "-", "=", "a\\", "9" * 5000, "\udcff", "nan", "1e999"]
)
NAMES = st.sampled_from(
    [
        "/file",
        "/model",
        "/think",
        "/set",
        "/set seed",
        "/set tree_size",
        "/set max_tokens",
        "/temp",
        "/raw",
        "/save",
        "/load",
        "/clear",
        "/reset",
        "/undo",
        "/quit",
        "/Sav",
        "/sa-ve",
    ]
)


@given(typed=st.lists(st.tuples(NAMES, ARGUMENTS), min_size=10, max_size=10))
def test_no_mistyped_command_loses_the_conversation(command, questions, tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    lines = ["one", *(f"{name} {argument}" for name, argument in typed), "two"]
    status, _, err = command("chat", "-m", 2, stdin="\n".join(lines).encode(errors="surrogateescape"))
    first, second = questions()  # /file may have attached what /save wrote.
    assert (status, first, second[-3:]) == (0, "one", "two"), err


def test_a_path_is_a_message_and_not_a_command():
    assert commands.parse_command("/usr/bin is what?") is None


def test_ctrl_c_does_not_wait_for_a_prefills_chunk_and_keeps_the_message(chat, questions, llama, monkeypatch):
    """The first chunk cannot end until the command after it has run."""
    next_command_has_run = threading.Event()
    run_round = scheduler.run_round

    def slow_round(*arguments):
        if not next_command_has_run.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            assert next_command_has_run.wait(60)
        return run_round(*arguments)

    expected = Chat(*llama).send("a paste\n\nand more", max_tokens=4).text
    monkeypatch.setattr(scheduler, "run_round", slow_round)
    monkeypatch.setattr(commands.Commands, "_set_raw", lambda *_: next_command_has_run.set())
    out, err = chat("a paste", "/raw", "and more")
    assert "The message is kept" in err
    assert (questions(), out) == (["a paste\n\nand more"], printable(expected) + "\n")


def test_file_takes_a_glob_and_a_cut_reply_names_the_chat_s_own_setting(chat, questions, tmp_path):
    for name in ("b.md", "a.md", "c.txt"):
        (tmp_path / name).write_text(f"text of {name}")
    _, err = chat(f"/file {tmp_path}/*.py", f"/file {tmp_path}/*.md", "Hi")
    (question,) = questions()
    assert question.index("text of a.md") < question.index("text of b.md") and "c.txt" not in question
    assert "No file matches" in err
    assert "/set max_tokens" in err and "--max-tokens" not in err
