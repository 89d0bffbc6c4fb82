"""`Chat`: a conversation that keeps its messages and its KV cache between turns."""

import logging
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial, reduce
from os import PathLike
from typing import Unpack

from mlx_spec.chat.saved import read_chat, saved_form, write_chat
from mlx_spec.chat.tool_runner import functions_by_name, run_call
from mlx_spec.chat.truncation import truncated_prompt
from mlx_spec.engine.checks import whole_number
from mlx_spec.engine.sampling_options import SamplingOptions
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.attachments import with_inline_images
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import ToolSchema, function_of
from mlx_spec.generation.asynchronous import in_thread
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import Tokenizer, resolve, wrap_tokenizer
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.model import Model, check_model
from mlx_spec.options import ChatOptions, ResolvedOptions, check_keywords
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prompting.chat_template import check_messages, tool_schemas
from mlx_spec.prompting.prompt import Prompt, is_conversation, prepare
from mlx_spec.user_input import user_path

logger = logging.getLogger(__name__)

Content = str | Message | Sequence[Message] | None  # A dict without a role is a part of the user's message.

DEFAULT_MAX_STEPS = 10


class Chat:
    """A conversation with a model. Each turn prefills only what is new since the last one.

    Attributes:
        messages: The history, the system message included. It may be edited between turns.
        tools: The JSON schemas of the tools that the model may call, or None.
        omitted: With `truncate`, the oldest messages that the last prompt left out. `messages` has them too.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        system: str | None = None,
        tools: Sequence[ToolSchema | Callable[..., object]] | None = None,
        *,
        truncate: bool = False,
        max_tokens: int | None = None,
        enable_thinking: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> None:
        """Start a conversation.

        Args:
            model: A model from `load`.
            tokenizer: Its tokenizer.
            system: The system message.
            tools: JSON schemas in OpenAI's format, or functions with type hints.
            truncate: When the context is full, leave the oldest turns out of the prompt, and log a warning. By default
                such a turn raises an error.
            max_tokens, enable_thinking, sampling: The keywords of every turn that does not set them itself.
        """
        check_model(model)
        check_keywords(sampling)
        _refuse_prompt_cache(sampling)
        self._defaults = {"max_tokens": max_tokens, "enable_thinking": enable_thinking, **sampling}
        self._functions = functions_by_name(tools)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.tools = tool_schemas(tools)
        self.omitted: list[Message] = []
        self._overflowing: list[Message] = []  # the conversation for which those were left out
        self._truncates = truncate
        self._model = model
        self._tokenizer = wrap_tokenizer(tokenizer)
        self._prefix_cache = PrefixCache(is_one_conversation=True)

    def send(self, content: Content = None, **options: Unpack[ChatOptions]) -> GenerationResponse:
        """Take a turn, and wait for the whole reply.

        Args:
            content, options: As for `stream`.

        Returns:
            The last response, with the `text`, `answer`, `reasoning` and `tool_calls` of the whole reply.
        """
        return reduce(_joined, self.stream(content, **options))

    async def asend(self, content: Content = None, **options: Unpack[ChatOptions]) -> GenerationResponse:
        """Do what `send` does, without blocking the event loop."""
        whole = None
        async with aclosing(self.astream(content, **options)) as responses:
            async for response in responses:
                whole = _joined(whole, response)
        assert whole is not None
        return whole

    def run(
        self, content: Content = None, *, max_steps: int = DEFAULT_MAX_STEPS, **options: Unpack[ChatOptions]
    ) -> GenerationResponse:
        """Take turns, and run the functions that the model calls, until it answers without a call.

        The arguments are converted to the types that a function declares. If that fails, or if the function raises an
        exception, the model gets the error as the result.

        Args:
            content, options: As for `stream`. A `tool_choice` that forces a call applies to the first reply only.
            max_steps: The greatest number of replies.

        Returns:
            The last reply, as `send` returns it. The calls and their results are in `messages`.

        Raises:
            MlxSpecError: If the model still calls tools in its last reply. `run()` can go on from there.
        """
        tools = options.get("tools", self.tools)
        functions = {**self._functions, **functions_by_name(tools)}
        offered = [function_of(tool).get("name") for tool in tool_schemas(tools) or ()]
        for name in offered:
            if name not in functions:
                raise ArgumentError(f"The tool {name} is a schema, so it cannot be run. Give a function, or use send.")
        functions = {name: function for name, function in functions.items() if name in offered}
        if options.get("tool_choice") == "none":
            functions = {}
        for _ in range(whole_number("max_steps", max_steps, 1)):
            reply = self.send(content, **options)
            if not reply.tool_calls or not functions:
                return reply
            for call in reply.tool_calls:
                self.messages.append(run_call(call, functions))
            content = None
            options.pop("tool_choice", None)
        raise MlxSpecError(f"The model still calls tools after {max_steps} replies. Call run() to let it go on.")

    def stream(
        self, content: Content = None, **options: Unpack[ChatOptions]
    ) -> Generator[GenerationResponse, None, None]:
        """Take a turn, token by token.

        The turn joins `messages` with its first token, so a reply that is cut short is kept as far as it went.

        Args:
            content: The user's text, a list of its parts such as images, or one or more messages such as a tool's
                results. With None, the model replies to the history as it is. If the last message is the assistant's,
                the model continues that message.
            options: The keywords of `stream_generate`. Stop strings apply to the answer alone. Without `max_tokens`,
                the reply runs until it ends, loops or fills the context.

        Returns:
            A generator of responses. The `text` of each is its `answer`, without reasoning and tool calls.
        """
        added = _as_messages(content)
        _refuse_prompt_cache(options)
        resolved = resolve(self._model, self._tokenizer, {"tools": self.tools}, self._defaults, options)
        messages = [*self.messages, *added]
        omitted_before = self._still_omitted(messages)
        prompt, omitted = self._prompt(messages, omitted_before, resolved)
        request = Request(prompt, resolved)
        if len(omitted) > len(omitted_before):
            logger.warning(
                f"The context is full, so the model no longer sees the oldest {len(omitted)} messages. "
                "They are still part of the conversation, and are saved with it."
            )
        if omitted != omitted_before:
            self._overflowing = [dict(message) for message in messages]
        self.omitted = omitted
        return self._run_turn(added, request)

    def astream(
        self, content: Content = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[GenerationResponse, None]:
        """Do what `stream` does, without blocking the event loop.

        Args:
            content, options: As for `stream`.

        Returns:
            An async generator of responses.
        """
        return in_thread(lambda: self.stream(content, **options))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the messages and the tools as JSON.

        Args:
            path: The file to write. An existing file is replaced only if it is empty or a saved chat.
        """
        write_chat(user_path(path), saved_form(self._model, self.messages, self.tools))

    def load(self, path: str | PathLike[str]) -> None:
        """Replace the messages and the tools with those of a saved chat. If it cannot be read, nothing changes.

        Args:
            path: A file that `save` wrote with this model.
        """
        self.messages, self.tools = read_chat(user_path(path), self._model)
        self.omitted = []

    def _prompt(
        self, messages: list[Message], omitted: list[Message], options: ResolvedOptions
    ) -> tuple[Prompt, list[Message]]:
        """Return the prompt for `messages`, and those of them that it leaves out. `omitted` are out already."""
        if not is_conversation(messages):
            raise ArgumentError("There is no message to reply to. Give it some text.")
        context_length = self._model.context_length
        make_prompt = partial(prepare, options=options, is_reused=True)
        if not self._truncates or context_length is None:
            return make_prompt(messages), []
        limit = options.settings.max_tokens
        return truncated_prompt(check_messages(messages), omitted, make_prompt, context_length, limit)

    def _still_omitted(self, messages: list[Message]) -> list[Message]:
        """Return the messages that stay out. They come back once the turn that pushed them out is edited or gone."""
        return self.omitted if messages[: len(self._overflowing)] == self._overflowing else []

    def _run_turn(self, added: list[Message], request: Request) -> Generator[GenerationResponse, None, None]:
        turn = request.prompt.turn
        assert turn is not None
        message: Message = {"role": "assistant", "content": ""}
        with closing(run_alone(request, self._prefix_cache)) as responses:
            for response in responses:
                if response.generation_tokens == 1:
                    self.messages += added
                    if turn.prefill:
                        message = {**self.messages.pop(), "content": turn.prefill}
                    elif turn.thought is not None:
                        reasoning = turn.thought.text.lstrip("\n")
                        message = {**self.messages.pop(), "content": "", "reasoning_content": reasoning}
                    self.messages.append(message)
                _extend_message(message, response)
                yield replace(response, text=response.answer)


def _refuse_prompt_cache(options: Mapping[str, object]) -> None:
    if options.get("prompt_cache") is not None:
        raise ArgumentError("A Chat keeps its own cache. Leave out prompt_cache.")


def _joined(earlier: GenerationResponse | None, response: GenerationResponse) -> GenerationResponse:
    """Return `response` with the text and the calls of the reply before it."""
    if earlier is None:
        return response
    answer = earlier.answer + response.answer
    reasoning = earlier.reasoning + response.reasoning
    tool_calls = earlier.tool_calls + response.tool_calls
    return replace(response, text=answer, answer=answer, reasoning=reasoning, tool_calls=tool_calls)


def _as_messages(content: Content) -> list[Message]:
    if content is None:
        return []
    if isinstance(content, str):
        if not content.strip():
            raise ArgumentError("The message is empty. Give it some text.")
        return [{"role": "user", "content": content}]
    items = [content] if isinstance(content, dict) else content
    if isinstance(items, list | tuple) and items and all(map(_is_part, items)):
        items = [{"role": "user", "content": list(items)}]
    return with_inline_images(check_messages(items))  # The history must not change when a file does.


def _is_part(item: object) -> bool:
    return isinstance(item, dict) and "type" in item and "role" not in item


def _extend_message(message: Message, response: GenerationResponse) -> None:
    """Add a response to the assistant's message, under the keys that chat templates read."""
    message["content"] += response.answer
    if response.reasoning:
        message["reasoning_content"] = message.get("reasoning_content", "") + response.reasoning
    for call in response.tool_calls:
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
