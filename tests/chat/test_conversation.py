import mlx.core as mx
import pytest

from mlx_spec import Chat, MlxSpecError, generate
from mlx_spec.generation.chat_template import prompt_tokens

DIGITS = [lambda _, logits: mx.where((mx.arange(512) >= 15) & (mx.arange(512) < 25), logits, -mx.inf)]


def test_a_second_turn_reads_only_what_is_new(llama):
    chat, progress = Chat(*llama, system="Be brief"), []
    first = chat.send("Hi", max_tokens=5, logits_processors=DIGITS)
    second = chat.send("More", max_tokens=5, prompt_progress_callback=lambda done, _: progress.append(done))
    assert [m["content"] for m in chat.messages] == ["Be brief", "Hi", first.text, "More", second.text]
    assert [m["role"] for m in chat.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert progress[0] == first.prompt_tokens + 4
    assert second.text == generate(*llama, prompt_tokens(llama[1], chat.messages[:-1]), max_tokens=5)


def test_an_edited_history_is_read_again(llama):
    chat = Chat(*llama)
    chat.send("Hi", max_tokens=5, logits_processors=DIGITS)
    chat.messages[0]["content"] = "Yo"
    assert chat.send("More", max_tokens=5).text == generate(
        *llama, prompt_tokens(llama[1], chat.messages[:-1]), max_tokens=5
    )


def test_a_reply_cut_short_is_kept_and_a_refused_turn_is_not(llama):
    chat = Chat(*llama)
    responses = chat.stream("Hi", logits_processors=DIGITS)
    text = next(responses).text + next(responses).text
    responses.close()
    for content in (" ", "X" * 500):
        with pytest.raises(MlxSpecError):
            chat.send(content)
    assert chat.messages == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
