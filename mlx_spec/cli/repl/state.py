"""What a chat consists of: a model, a conversation, and the settings of its replies."""

from dataclasses import replace

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.chat.conversation import Chat
from mlx_spec.cli.attachments import Attachment, join_message
from mlx_spec.cli.loading import load_spinner
from mlx_spec.cli.output.terminal import note
from mlx_spec.cli.repl.settings import ChatSettings
from mlx_spec.distributed.ranks import LeaderTarget
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.reply_format import Message
from mlx_spec.generation.resolve import resolve
from mlx_spec.loading.load import options_for_another_model
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.pool import ModelPool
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
        self._pool = ModelPool(max_bytes=0, on_load=self._use, on_unload=self._drop)  # It holds one model at a time.
        self._pool.add(*loaded, options)
        self._lease = self._pool.lease(options)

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
        options = self._first_options
        if canonical_name(name) != canonical_name(str(options.name)):
            options = options_for_another_model(replace(options, template_variables=self.settings.variables), name)
        previous_options = self.load_options
        messages = self.chat.messages
        tools = self.chat.tools
        failure = self._try_to_use(options)
        if failure is not None:
            if not self.has_model:
                note(f"Going back to {previous_options.name}.")
            if (second_failure := self._try_to_use(previous_options)) is not None:
                raise ModelLost(f"{second_failure} To go on with the conversation, run `mlx-spec chat MODEL --resume`.")
        self.chat.messages = messages
        self.chat.tools = tools
        if failure is not None:
            raise failure

    def _try_to_use(self, options: LoadOptions) -> BaseException | None:
        """Give the present model up for another, and return the error if that cannot be loaded."""
        self._lease.release()
        self._lease = self._pool.lease(options)
        with load_spinner(options.name):
            while not self._lease.ready.done():
                self._pool.work()
        return self._lease.ready.exception()

    def _use(self, model: Model, tokenizer: TokenizerWrapper, options: LoadOptions) -> None:
        resolve(model, tokenizer, self.settings.from_flags)  # A bad flag is refused before the user types anything.
        self._recommended = recommended_sampling(model.name, model.folder)
        self.model = model
        self.tokenizer = tokenizer
        self.load_options = options
        self.chat = Chat(model, tokenizer, truncate=True)

    def _drop(self, _: None) -> None:
        del self.model, self.tokenizer, self.chat
