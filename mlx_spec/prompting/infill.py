"""Makes the prompt with which a model fills in the middle (FIM): the text before a cursor, then the text after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.errors import ArgumentError
from mlx_spec.options import LineLimits, ResolvedOptions
from mlx_spec.prompting.chat_template import as_plain_text, check_text
from mlx_spec.prompting.length_guard import check_text_length

# The tokens that come before the prefix, the suffix and the middle.
FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma and Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 - DeepSeek's bars are full-width
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
REPOSITORY_TOKENS = ("<|repo_name|>", "<repo_name>")
FILE_TOKENS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# An instruct model may end a middle with one of these, although its own EOS token is that of a turn.
END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|EOT|>", "▁<EOT>")
# Editors send neither name, so these are the ones that llama.cpp puts in their place.
REPOSITORY_NAME = "myproject"
FILE_NAME = "filename"
DEFAULT_REPLY_ROOM = 256  # Snippets leave so many tokens of the context to a reply that has no limit.


class Snippet(NamedTuple):
    file_name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """The text around an editor's cursor.

    Attributes:
        snippets: Text from other places, the oldest first. The oldest are left out if the context has no room for them.
        line_limits: The lines at which the reply ends.
    """

    prefix: str
    suffix: str
    snippets: Sequence[Snippet] = ()
    line_limits: LineLimits | None = None


class Gap(NamedTuple):
    """The facts about a FIM prompt that its tokens do not show.

    Attributes:
        snippets_end: The number of tokens up to the end of the last snippet.
        cursor: The number of tokens up to the end of the prefix. The next keystroke changes the prompt near there.
        end_ids: The tokens that end the reply, besides the model's EOS tokens.
        line_limits: As in `Infill`.
    """

    snippets_end: int
    cursor: int
    end_ids: frozenset[int]
    line_limits: LineLimits | None


class _Encoder:
    """Has a model's FIM tokens, and encodes the texts between them."""

    def __init__(self, options: ResolvedOptions) -> None:
        tokenizer = self._tokenizer = options.tokenizer
        self._context_length = options.model.context_length
        names = next((names for names in FIM_TOKENS if len(_ids_of(tokenizer, names)) == len(names)), None)
        if names is None:
            raise ArgumentError(
                f"{options.model.name} has no fill-in-the-middle tokens, so it cannot take a suffix. "
                "Use a model that has them, such as Qwen2.5-Coder or Qwen3.5."
            )
        self.prefix_id, self.suffix_id, self.middle_id = _ids_of(tokenizer, names)
        self.repository_ids = _ids_of(tokenizer, REPOSITORY_TOKENS)[:1]
        self.file_ids = _ids_of(tokenizer, FILE_TOKENS)[:1]
        markers = (*names, *REPOSITORY_TOKENS, *FILE_TOKENS, *END_TOKENS)
        self.end_ids = frozenset(_ids_of(tokenizer, markers))
        # Neither FIM tokens nor think tags are usually marked as special.
        known = " ".join([*markers, str(tokenizer.chat_template)])
        self._control_tokens = [name for name in tokenizer.get_added_vocab() if "<" in name and name in known]

    def text(self, text: str) -> list[int]:
        if not text:
            return []
        check_text_length(self._tokenizer, text, self._context_length)
        return as_plain_text(self._tokenizer, [{"role": "user", "content": check_text(text)}], self._control_tokens)

    def continued_text(self, text: str) -> list[int]:
        """Return the tokens without the space that SentencePiece puts before a text. A newline takes that space."""
        newline = self._tokenizer.encode("\n", add_special_tokens=False)
        return self.text(text) if len(newline) == 1 else self.text("\n" + text)[len(newline) :]


def infill_prompt(infill: Infill, options: ResolvedOptions) -> tuple[list[int], Gap]:
    """Return the prompt's tokens, or raise an `ArgumentError` if the model has no FIM tokens.

    With a token that separates files, the snippets are laid out as a repository, as Qwen2.5-Coder was trained:

        <|repo_name|>NAME
        <|file_sep|>NAME
        SNIPPET<|file_sep|>NAME
        <|fim_prefix|>PREFIX<|fim_suffix|>SUFFIX<|fim_middle|>

    Without one, they start the prefix.
    """
    encoder = _Encoder(options)
    prefix = encoder.text(infill.prefix)
    ending = [encoder.suffix_id, *encoder.continued_text(infill.suffix), encoder.middle_id]
    before_snippets = options.tokenizer.encode("")  # This is the BOS token, if the model has one.
    after_snippets = []
    if infill.snippets and encoder.file_ids:
        if encoder.repository_ids:
            before_snippets += encoder.repository_ids + encoder.text(f"{REPOSITORY_NAME}\n")
        after_snippets = [*encoder.file_ids, *encoder.text(f"{FILE_NAME}\n"), encoder.prefix_id]
    else:
        before_snippets.append(encoder.prefix_id)
    others_length = sum(map(len, (before_snippets, after_snippets, prefix, ending)))
    start = before_snippets + _newest_snippets(encoder, infill.snippets, _prompt_room(options) - others_length)
    up_to_cursor = start + after_snippets + prefix
    return up_to_cursor + ending, Gap(len(start), len(up_to_cursor), encoder.end_ids, infill.line_limits)


def _prompt_room(options: ResolvedOptions) -> float:
    """Return how long the prompt may be if the reply is to fit too. The reply gets at most a quarter of the context."""
    context_length = options.model.context_length
    if context_length is None:
        return float("inf")
    max_tokens = DEFAULT_REPLY_ROOM if options.settings.max_tokens == -1 else options.settings.max_tokens
    return context_length - min(max_tokens, context_length // 4)


def _newest_snippets(encoder: _Encoder, snippets: Sequence[Snippet], room: float) -> list[int]:
    tokens: list[int] = []
    for file_name, text in reversed(snippets):
        snippet = encoder.file_ids + encoder.text(f"{file_name}\n{text}" if encoder.file_ids else f"{text}\n\n")
        if len(snippet) + len(tokens) > room:
            break
        tokens = snippet + tokens
    return tokens


def _ids_of(tokenizer: TokenizerWrapper, names: Sequence[str]) -> list[int]:
    """Return the ids of those tokens that the vocabulary has."""
    ids = [tokenizer.convert_tokens_to_ids(name) for name in names]
    return [token for token in ids if token is not None and tokenizer.convert_ids_to_tokens(token) in names]
