"""A conversation that keeps its messages and its caches between turns."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from mlx_spec.chat.template import Message, prompt_tokens
from mlx_spec.engine.context import Context
from mlx_spec.engine.response import GenerationResponse
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.reply import Reply, check_model


class Chat:
    """`messages` is the history, the system message included. It may be edited between turns."""

    def __init__(self, model: Model, tokenizer: Any, system: str | None = None) -> None:
        check_model(model)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._model, self._tokenizer = model, tokenizer
        self._context: Context | None = None

    def send(self, content: str, **options: Any) -> GenerationResponse:
        """The last response of `stream`, with the whole reply as its text."""
        for response in self.stream(content, **options):
            last = response
        return replace(last, text=self.messages[-1]["content"])

    def stream(self, content: str, **options: Any) -> Generator[GenerationResponse, None, None]:
        """Reply to the user's `content`, with the options of `stream_generate`.

        The turn joins `messages` with its first token, so a reply that is cut short is kept as far as it went.
        """
        if not isinstance(content, str) or not content.strip():
            raise ArgumentError("The message is empty. Give it some text.")
        if options.get("prompt_cache") is not None:
            raise ArgumentError("A Chat keeps its own cache. Leave out prompt_cache.")
        question = {"role": "user", "content": content}
        prompt = prompt_tokens(self._tokenizer, [*self.messages, question])
        return self._turn(question, Reply(self._model, self._tokenizer, prompt, **options))

    def _turn(self, question: Message, reply: Reply) -> Generator[GenerationResponse, None, None]:
        # Taken away until the turn ends well: an error in mid-round may leave it half written.
        context, self._context = self._context, None
        if context is None or not context.can_serve(reply.prompt):
            with engine_stream():
                context = Context(self._model.target, self._model.speculator)
        answer = {"role": "assistant", "content": ""}
        with closing(reply.stream(context)) as responses:
            for response in responses:
                if response.generation_tokens == 1:
                    self.messages += [question, answer]
                answer["content"] += response.text
                yield response
        self._context = context
