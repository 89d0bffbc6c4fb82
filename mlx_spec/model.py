"""The loaded model that `load` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.drafters.untrained import UntrainedDrafter
from mlx_spec.engine.cache import PromptCache, checked_max_kv_size
from mlx_spec.engine.ngrams.cache import NgramCache, ScoredReply
from mlx_spec.engine.protocols import Drafter, Target, TreeTarget
from mlx_spec.engine.tree_size.policy import PolicyHistory
from mlx_spec.errors import ArgumentError
from mlx_spec.targets.native.eviction import TriAttentionBudget
from mlx_spec.vision.model_vision import Vision

MAX_VOCAB_PADDING = 1024  # The vocabularies of one family's models may differ by this many unused tokens.
MODULE_ATTRIBUTES = ("args", "layers", "model", "model_type", "eval", "train", "freeze", "parameters", "set_dtype")
NOT_A_MODULE = "It is not an nn.Module: use mlx_lm.load for that, or load(..., return_config=True) for its config."


class Drafting(NamedTuple):
    """A drafter, and the timings from which requests that use it choose their tree sizes."""

    drafter: Drafter | None
    policy_history: PolicyHistory


@dataclass
class ModelMemo:
    """What a model's requests work out once, and then share.

    Attributes:
        draft_models: The drafter and the timings for each `draft_model`, by `num_draft_tokens`.
        working_quantizations: Each group size and number of bits with which the KV cache has been tried.
        kv_budget: A calibrated budget, of any size.
        has_ignored_max_kv_size: Whether the user has been told that this option has no effect.
        keep_reply: Stores a reply that has ended, if the user has asked for that.
    """

    draft_models: "WeakKeyDictionary[Model, dict[int, Drafting]]" = field(default_factory=WeakKeyDictionary)
    working_quantizations: set[tuple[int, int]] = field(default_factory=set)
    kv_budget: TriAttentionBudget | None = None
    has_ignored_max_kv_size: bool = False
    keep_reply: Callable[[ScoredReply], None] | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A target model and its drafter. Get one from `load`, and pass it to the generation functions.

    Requests and threads may share a model. Its weights never change. It only collects what later requests can
    reuse, such as the timings from which they choose their tree sizes.

    Attributes:
        name: The zoo name, hub id or folder that was loaded.
        drafter: The name of the trained drafter, or None if there is none.
        weaver: The name of the Weaver, or None if there is none.
        backend: "metal", "cpu" or "mlx".

    Those attributes and `make_cache` are public. All others are internal.
    """

    name: str
    folder: Path
    vocab_size: int
    context_length: int | None
    target: Target = field(repr=False)
    trained_drafter: Drafter | None = field(default=None, repr=False)
    drafter: str | None = None
    weaver: str | None = None
    lookup: bool = field(default=False, repr=False)  # whether the n-gram cache adds to the drafts
    chains_only: bool = field(default=False, repr=False)  # lets a benchmark compare trees with chains
    drafter_path: Path | None = field(default=None, repr=False)
    weaver_path: Path | None = field(default=None, repr=False)
    has_own_caches: bool = field(default=True, repr=False)  # If it has, mlx-lm ignores `max_kv_size`.
    variant: str = field(default="", repr=False)  # describes the adapter and the overrides of the config, if any
    head_start: Sequence[ScoredReply] = field(default=(), repr=False)  # the model's replies to our own prompts
    vision: Vision = field(default_factory=Vision, repr=False)
    # A copy that `replace` makes gets new ones of these.
    policy_history: PolicyHistory = field(default_factory=PolicyHistory, init=False, repr=False)
    ngrams: NgramCache = field(default_factory=NgramCache, init=False, repr=False)
    memo: ModelMemo = field(default_factory=ModelMemo, init=False, repr=False)

    @property
    def backend(self) -> str:
        return self.target.backend.name

    if not TYPE_CHECKING:  # A type checker should report these uses itself.

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" {NOT_A_MODULE}" if name in MODULE_ATTRIBUTES else ""
            raise AttributeError(f"A Model has no attribute {name!r}.{hint}")

        def __call__(self, *_: object, **__: object) -> NoReturn:
            raise TypeError(f"A Model cannot be called. {NOT_A_MODULE}")

    def make_cache(self, max_kv_size: int | None = None) -> PromptCache:
        """Return an empty `prompt_cache`. mlx-lm's `make_prompt_cache(model)` calls this.

        Args:
            max_kv_size: As for `stream_generate`. mlx-lm's function does not pass its own argument on.
        """
        if max_kv_size is None or self.has_own_caches:
            return self.target.make_prompt_cache()
        return self.target.make_prompt_cache(checked_max_kv_size(max_kv_size))

    @cached_property
    def default_drafter(self) -> Drafter | None:
        """The drafter of a request without a `draft_model`."""
        return UntrainedDrafter() if self.trained_drafter is None and self.lookup else self.trained_drafter

    def drafting_with(self, small: "Model", max_depth: int) -> Drafting:
        """Return the drafter and the timings for a `draft_model`. Each call gets the same, so caches can be reused."""
        drafter = replace(self.drafted_by(small), max_depth=max_depth)
        by_depth = self.memo.draft_models.setdefault(small, {})
        return by_depth.setdefault(max_depth, Drafting(drafter, PolicyHistory()))

    def drafted_by(self, small: "Model") -> SmallModelDrafter:
        """Return a drafter that runs the model `small`, or raise an `ArgumentError` if the two do not fit."""
        if not isinstance(self.target, TreeTarget):
            raise _cannot_draft(self)
        if not isinstance(small.target, TreeTarget):
            raise _cannot_draft(small)
        if abs(small.vocab_size - self.vocab_size) > min(MAX_VOCAB_PADDING, self.vocab_size // 20):
            raise ArgumentError(f"{small.name} has another vocabulary than {self.name}. Use one of the same family.")
        return SmallModelDrafter(small.target, self.vocab_size)


def _cannot_draft(model: Model) -> ArgumentError:
    return ArgumentError(f"{model.name} can only decode plainly, so it cannot draft or be drafted for.")


def check_model(model: object, name: str = "The model") -> None:
    """Refuse an argument that did not come from `load`, such as one of mlx-lm's own models."""
    if not isinstance(model, Model):
        raise ArgumentError(f"{name} is a {type(model).__name__}. Load it with mlx_spec.load().")
