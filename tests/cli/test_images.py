"""Images on the command line and in the chat."""

import json
import shlex

import pytest

from mlx_spec.cli.attachments import join_message, read_attachment, split_message
from mlx_spec.cli.repl.commands import parse_command
from tests.support.images import OTHER_PICTURE, PICTURE, QWEN, cases
from tests.support.models import FIXTURES

SEEING = ["--model", FIXTURES / QWEN, "--drafter", "none", "--precise", "--no-think", "--temp", 0, "--max-tokens", 24]
ANSWER = cases(QWEN)["one_image"]["greedy_text"]
SCREENSHOT = "Screenshot 2026-12-31 at 9.41.00\u202fAM (2).png"  # macOS puts a narrow space before AM.


@pytest.fixture
def dropped(tmp_path):
    """Return a screenshot's path as Terminal writes it."""
    (tmp_path / SCREENSHOT).write_bytes(PICTURE.read_bytes())
    return "".join(f"\\{each}" if each in " ()" else each for each in str(tmp_path / SCREENSHOT)) + " "


@pytest.mark.parametrize("flag", ["-f", "--image"])
def test_generate_shows_the_model_an_image_whatever_its_name(command, flag, tmp_path):
    (tmp_path / "photo.txt").write_bytes(PICTURE.read_bytes())
    status, printed, _ = command("generate", *SEEING, flag, tmp_path / "photo.txt", "What is this?", "--json")
    assert (status, json.loads(printed)["text"]) == (0, ANSWER)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-f", PICTURE], "cannot see images"),
        (["--image", __file__], "is not a JPEG"),
        (["--image", "https://example.invalid/a.png"], "not fetched from URLs"),
        (["-f", PICTURE, "--ignore-chat-template"], "needs the chat template"),
    ],
)
def test_generate_refuses_an_image_that_the_model_would_not_get(command, arguments, cause):
    status, printed, errors = command("generate", *arguments, "What is this?")
    assert status != 0 and not printed
    assert cause in " ".join(errors.split())


def test_a_dropped_image_is_answered_and_is_still_there_after_a_restart(command, dropped, empty_cache, tmp_path):
    _, printed, _ = command("chat", *SEEING, stdin=f"/file {dropped}\nWhat is this?\n")
    assert printed.strip() == ANSWER
    (tmp_path / SCREENSHOT).unlink()
    _, printed, errors = command("chat", *SEEING, "--resume", stdin="Say more.\n")
    assert printed.strip() == cases(QWEN)["second_turn"]["greedy_text"]
    assert "[image] What is this?" in errors


def test_a_chat_with_a_model_that_cannot_see_refuses_the_file_and_goes_on(command):
    status, printed, errors = command("chat", "--max-tokens", 2, stdin=f"/file {PICTURE}\nHello\n")
    assert "cannot see images" in " ".join(errors.split())
    assert status == 0 and printed.strip()


def test_a_line_of_dropped_images_is_attached_and_any_other_is_a_message(dropped):
    for line in (dropped.strip(), shlex.quote(str(PICTURE)), f"{dropped}{OTHER_PICTURE}"):
        assert parse_command(line) == ("/file", line)
    for line in (__file__, f"{PICTURE} is its name", "/no/such.png", f"/{'a/' * 99_999}", "/a/\0", "'/a"):
        assert parse_command(line) is None


def test_a_message_that_was_stopped_keeps_its_image_when_more_is_typed():
    image = read_attachment(PICTURE)
    stopped = join_message(["a", image, "b"])
    texts = [{"type": "text", "text": text} for text in ("a", "b\n\nc")]
    assert join_message([*split_message(stopped), "c"]) == [texts[0], image, texts[1]]
