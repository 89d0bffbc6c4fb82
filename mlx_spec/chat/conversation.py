"""A conversation that keeps its messages and its caches between turns."""

from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from mlx_spec.chat.saved import read_chat, write_chat
from mlx_spec.chat.turns import chat_reply
from mlx_spec.engine.state import SequenceState
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.asynchronous import in_thread
from mlx_spec.generation.chat_template import Message, check_messages, tool_schemas
from mlx_spec.generation.options import check_model
from mlx_spec.generation.request import Request, wrapped
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.model import Model

Content = str | Message | Sequence[Message] | None


class Chat:
    """`messages` is the history, the system message included. It may be edited between turns.

    `tools` are JSON schemas in OpenAI's format, or functions with type hints and a docstring.
    """

    def __init__(
        self, model: Model, tokenizer: Any, system: str | None = None, tools: Sequence[Any] | None = None
    ) -> None:
        check_model(model)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.tools = tool_schemas(tools)
        self._model, self._tokenizer = model, wrapped(tokenizer)
        self._context: SequenceState | None = None

    def send(self, content: Content = None, **options: Any) -> GenerationResponse:
        """The last response of `stream`, with the whole reply's `text`, `reasoning` and `tool_calls`."""
        answer, reasoning, calls = "", "", []
        for last in self.stream(content, **options):
            answer, reasoning = answer + last.answer, reasoning + last.reasoning
            calls += last.tool_calls
        return replace(last, text=answer, answer=answer, reasoning=reasoning, tool_calls=calls)

    def stream(self, content: Content = None, **options: Any) -> Generator[GenerationResponse, None, None]:
        """Reply to the user's text, to messages such as a tool's results, or with neither to the history as it is.

        The options are those of `stream_generate`, and `enable_thinking` and `chat_template_args` for the template.
        A response's `text` is its `answer`. The turn joins `messages` with its first token, so a reply that is cut
        short is kept as far as it went.
        """
        if isinstance(content, str) and not content.strip():
            raise ArgumentError("The message is empty. Give it some text.")
        if options.get("prompt_cache") is not None:
            raise ArgumentError("A Chat keeps its own cache. Leave out prompt_cache.")
        content = {"role": "user", "content": content} if isinstance(content, str) else content
        added = check_messages([content] if isinstance(content, dict) else [] if content is None else content)
        options = {"tools": self.tools, **options}
        return self._turn(added, chat_reply(self._model, self._tokenizer, [*self.messages, *added], **options))

    def astream(self, content: Content = None, **options: Any) -> AsyncGenerator[GenerationResponse, None]:
        """`stream`, without blocking the event loop."""
        return in_thread(lambda: self.stream(content, **options))

    def save(self, path: str | PathLike[str]) -> None:
        """The messages and the tools, as JSON. It replaces no file but another saved chat."""
        write_chat(Path(path).expanduser(), self._model, check_messages(self.messages), self.tools)

    def load(self, path: str | PathLike[str]) -> None:
        """Go on from a chat that was saved with this model. If it cannot be read, nothing changes."""
        self.messages, self.tools = read_chat(Path(path).expanduser(), self._model)

    def _turn(self, added: list[Message], reply: Request) -> Generator[GenerationResponse, None, None]:
        context, self._context = self._context, None  # a turn that starts meanwhile must not share it
        message: Message = {"role": "assistant", "content": ""}
        try:
            with closing(reply.stream(context, is_kept=True)) as responses:
                for response in responses:
                    if response.generation_tokens == 1:
                        self.messages += [*added, message]
                    _extend(message, response)
                    yield replace(response, text=response.answer)
        finally:
            if reply.is_intact and reply.has_started:
                self._context = reply.generation.context


def _extend(message: Message, response: GenerationResponse) -> None:
    """Under the keys that chat templates read."""
    message["content"] += response.answer
    if response.reasoning:
        message["reasoning_content"] = message.get("reasoning_content", "") + response.reasoning
    for call in response.tool_calls:
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
