"""What a chat consists of: a model, a conversation, and the settings of its replies."""

import gc
from dataclasses import replace

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.chat.conversation import Chat
from mlx_spec.cli.attachments import Attachment, join_message
from mlx_spec.cli.loading import load_model
from mlx_spec.cli.output.terminal import note
from mlx_spec.cli.repl.settings import ChatSettings
from mlx_spec.distributed.ranks import LeaderTarget
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.reply_format import Message
from mlx_spec.generation.resolve import resolve
from mlx_spec.loading.load import find_target, resolved_options
from mlx_spec.loading.options import LoadOptions
from mlx_spec.model import Model
from mlx_spec.options import ChatOptions
from mlx_spec.prompting.chat_template import user_turn
from mlx_spec.prompting.prompt import prepare
from mlx_spec.zoo.cards import canonical_name
from mlx_spec.zoo.sampling import recommended_sampling


class ModelLost(MlxSpecError):
    """The chat has given up its model for another, and can load neither."""


class ChatState:
    """The state that messages and commands change.

    Attributes:
        chat: The conversation.
        load_options: How the model was loaded.
        attachments: The files that will be put before the next message.
    """

    def __init__(self, loaded: tuple[Model, TokenizerWrapper], options: LoadOptions, settings: ChatSettings) -> None:
        self.settings = settings
        self.attachments: list[Attachment] = []
        self._first_options = options
        self._use(loaded, options)

    @property
    def has_model(self) -> bool:
        """False only after `ModelLost`."""
        return "model" in vars(self)

    @property
    def system_message(self) -> Message | None:
        messages = self.chat.messages
        return messages[0] if messages and messages[0]["role"] == "system" else None

    def set_system_prompt(self, text: str | None) -> None:
        """Replace the system prompt, or with None remove it."""
        others = self.chat.messages[0 if self.system_message is None else 1 :]
        self.chat.messages = others if text is None else [{"role": "system", "content": text}, *others]

    def attach(self, name: str, attachment: Attachment) -> int:
        """Add the file `name` to the next message if the model can take it. Return the length of its prompt so far."""
        attachments = [*self.attachments, attachment]
        limit = self.model.context_length
        messages = user_turn(join_message(attachments))
        options = resolve(self.model, self.tokenizer, {"max_image_tokens": self.turn_options().get("max_image_tokens")})
        length = len(prepare(messages, options, may_overflow=True))
        if limit is not None and length > limit:
            raise ArgumentError(
                f"With {name} the message has {length} tokens, and the model's context length is {limit}. "
                "Attach a part of it."
            )
        self.attachments = attachments
        return length

    def turn_options(self) -> ChatOptions:
        return self.settings.options(self.tokenizer, self._recommended)

    def switch_model(self, name: str) -> None:
        """Go on with another model. If that fails, the present one stays, or is loaded again."""
        if isinstance(self.model.target, LeaderTarget):
            raise ArgumentError("A model that is split over several ranks cannot be switched. Launch the other one.")
        options = self._options_for(name)
        find_target(options)  # A wrong name or a failed download is noticed while the present model is still loaded.
        previous_options = self.load_options
        messages = self.chat.messages
        tools = self.chat.tools
        failure = self._try_to_load(options)
        if failure is not None:
            note(f"Going back to {previous_options.name}.")
            second_failure = self._try_to_load(previous_options)
            if second_failure is not None:
                raise ModelLost(f"{second_failure} To go on with the conversation, run `mlx-spec chat MODEL --resume`.")
        self.chat.messages = messages
        self.chat.tools = tools
        if failure is not None:
            raise MlxSpecError(failure)

    def _options_for(self, name: str) -> LoadOptions:
        """Return how to load another model. The flags that name files or permit code apply to the first model only."""
        first = self._first_options
        if canonical_name(name) == canonical_name(str(first.name)):
            return first
        shared = LoadOptions(lookup=first.lookup, precise=first.precise, backend=first.backend, exact=first.exact)
        shared = replace(shared, learn=first.learn, template_variables=self.settings.variables)
        return resolved_options(replace(shared, name=name))

    def _try_to_load(self, options: LoadOptions) -> str | None:
        """Free the model, because two may not fit in memory, and load another. Return the reason of any failure."""
        for name in ("model", "tokenizer", "chat"):
            vars(self).pop(name, None)
        gc.collect()
        mx.clear_cache()
        try:
            self._use(load_model(options), options)
        except MlxSpecError as error:
            return str(error)
        except KeyboardInterrupt:
            return f"The loading of {options.name} was stopped."
        return None

    def _use(self, loaded: tuple[Model, TokenizerWrapper], options: LoadOptions) -> None:
        resolve(*loaded, self.settings.from_flags)  # A bad flag is refused before the user types anything.
        self.model, self.tokenizer = loaded
        self.load_options = options
        self.chat = Chat(*loaded, truncate=True)
        self._recommended = recommended_sampling(self.model.name, self.model.folder)
