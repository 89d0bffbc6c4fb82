"""A request: one prompt with its checked options. The scheduler starts it, and it then owns a `Sequence`."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from mlx_spec.drafters.untrained import UntrainedDrafter
from mlx_spec.engine.acceptance import SampledToken
from mlx_spec.engine.images import without_images
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.ngrams.cache import LIKELIEST_TOKENS, ScoredReply
from mlx_spec.engine.ngrams.lookup import CERTAIN, KnownText
from mlx_spec.engine.sequence import Sequence
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree_size.policy import TreeSizePolicy
from mlx_spec.formats.python_types import parse_answer
from mlx_spec.generation.response import CutReason, GenerationResponse, ResponseBuilder
from mlx_spec.generation.thinking_budget import with_thinking_budget
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.options import ResolvedOptions
from mlx_spec.prompting.prompt import Prompt
from mlx_spec.prompting.reply_plan import plan_reply
from mlx_spec.targets.mlx_lm_caches import cached_length
from mlx_spec.text.detokenizer import make_detokenizer
from mlx_spec.text.repetition import LoopDetector
from mlx_spec.text.reply_text import ReplyText


class Request:
    """One prompt and its reply. Making it compiles any grammar, and raises an `ArgumentError` if that fails.

    Attributes:
        settings: The options in the form that the engine uses.
        cached_tokens: The number of prompt tokens that needed no prefill, once the request has started.
        is_in_round: Whether a round has begun for it and not ended. The scheduler sets it.
    """

    def __init__(self, prompt: Prompt, options: ResolvedOptions) -> None:
        self.prompt = prompt
        self.options = options
        self._plan = plan_reply(prompt, options)
        self.settings = self._settings_for_prompt()
        self.cached_tokens = 0
        self.is_in_round = False
        self._sequence: Sequence | None = None
        self._responses: ResponseBuilder | None = None

    def _settings_for_prompt(self) -> SequenceSettings:
        options = self.options
        max_tokens = options.settings.max_tokens
        if options.model.context_length is not None:
            room = max(1, options.model.context_length - options.cached_positions - len(self.prompt))
            max_tokens = room if max_tokens == -1 else min(max_tokens, room)
        penalties = options.settings.penalties
        if penalties is not None and options.penalizes_reply_only:
            penalties = replace(penalties, reply_start=len(self.prompt))
        step_size = options.settings.prefill_step_size
        if self.prompt.gap is not None:  # An editor drops most of its requests, and nothing can stop a pass.
            step_size = min(step_size, options.model.target.backend.prefill_budget)
        # The n-gram cache gets no image's placeholders, so that it never drafts one.
        text = without_images(self.prompt.tokens, [image.span for image in self.prompt.images])
        return replace(
            options.settings,
            known_text=KnownText(text, options.settings.prediction),
            prefill_step_size=step_size,
            max_tokens=max_tokens,
            penalties=penalties,
            eos_ids=self._plan.eos_ids,
            matcher=with_thinking_budget(self._plan, options),
            keeps_state=self.prompt.is_reused,
        )

    def choice(self, number: int) -> "Request":
        """Return a request for another reply, whose seed is `number` higher. It shares all that has been prepared."""
        assert not self.has_started, "The request has been started."
        other = copy.copy(self)
        sampling = self.settings.sampling
        other.settings = replace(self.settings, sampling=replace(sampling, seed=sampling.seed + number))
        return other

    @property
    def has_started(self) -> bool:
        return self._sequence is not None

    @property
    def sequence(self) -> Sequence:
        assert self._sequence is not None, "The request has not been started."
        return self._sequence

    @property
    def is_finished(self) -> bool:
        return self.has_started and self.sequence.finish_reason is not None

    @property
    def has_valid_state(self) -> bool:
        """Whether the sequence's state can be used again. A round that broke off leaves it half written."""
        return self.has_started and not self.is_in_round and self.sequence.error is None

    @property
    def has_filled_context(self) -> bool:
        limit = self.options.model.context_length
        return limit is not None and self.options.cached_positions + len(self.sequence.tokens) >= limit

    def new_state(self) -> SequenceState:
        """Return the state before the prompt. If it will be reused, the drafter follows it even in plain decoding."""
        options = self.options
        needs_drafter = self.prompt.is_reused or self.settings.tree_size > 1
        with engine_stream():
            state = SequenceState(options.model.target, options.drafter if needs_drafter else None, self.settings.cache)
            state.salt = self.prompt.salt
            if options.prompt_cache is not None:
                state.cache.copy_from(options.prompt_cache.layers)
        return state

    def start(self, state: SequenceState, checkpoints: Iterable[int]) -> None:
        """Make the request's sequence.

        Args:
            state: The result of `new_state`, or one like it that holds the start of the prompt.
            checkpoints: The lengths at which to keep a cache checkpoint, besides the prompt's own.
        """
        options = self.options
        prompt = self.prompt
        self.cached_tokens = len(state.tokens)
        settings = replace(self.settings, checkpoint_lengths=sorted({*prompt.checkpoints, *checkpoints} - {0}))
        backend = options.model.target.backend
        self._sequence = Sequence(state, prompt.tokens, settings, backend, self._make_policy(), prompt.images)
        text = ReplyText(
            make_detokenizer(options.tokenizer, prompt.keeps_first_space),
            self._plan.new_parser(),
            options.stop_strings,
            is_chat=prompt.turn is not None,
            ends_at_first_call=options.tools is not None and not options.tools.allows_parallel,
            line_limits=None if prompt.gap is None else prompt.gap.line_limits,
        )
        answer_start = "" if prompt.turn is None else prompt.turn.prefill
        parse = None if options.schema is None else partial(parse_answer, options.answer_type, answer_start)
        loops = LoopDetector(partial(options.tokenizer.decode, prompt.tokens)) if options.stops_loops else None
        self._responses = ResponseBuilder(self._sequence, text, self.cached_tokens, parse, loops)

    def forget_start(self) -> None:
        """Drop the sequence of a request that is still in its prefill, so that it can be started again."""
        self._sequence = None
        self._responses = None

    def _make_policy(self) -> TreeSizePolicy | None:
        options = self.options
        if options.policy_history is None:
            return None
        has_trained_drafter = options.drafter is not None and not isinstance(options.drafter, UntrainedDrafter)
        uses_budget = has_trained_drafter or self._plan.rules.has_grammar  # The n-gram cache needs none.
        return TreeSizePolicy(options.policy_history, first_budget=self.settings.tree_size if uses_budget else 1)

    def respond(self, sampled: SampledToken) -> GenerationResponse:
        """Return the response for the sequence's newest token. Its text may end the request."""
        assert self._responses is not None, "The request has not been started."
        response = self._responses.build(sampled)
        if self.options.only_prefills:  # The prefill's last pass has given a token in any case.
            response = replace(response, text="", parts=[], generation_tokens=0, finish_reason="length")
        if response.finish_reason is not None:
            self.sequence.finish_reason = response.finish_reason
        return response

    def cut(self, reason: CutReason) -> None:
        """Make the next token the last, with the finish reason "length"."""
        assert self._responses is not None, "The request has not been started."
        self._responses.cut_reason = reason

    def stop(self) -> None:
        """End the reply after the token that was last given out. No later token is accepted or committed."""
        self.sequence.finish_reason = "stop"

    def raise_if_failed(self) -> None:
        if self.sequence.error is not None:
            raise self.sequence.error

    def scored_reply(self) -> ScoredReply:
        """Return the prompt and the reply so far. Without the n-gram cache, only the written tokens are known."""
        sequence = self.sequence
        if sequence.lookup is not None:
            return sequence.lookup.scored_reply()
        tokens = np.array(sequence.tokens, np.int32)
        likeliest = np.repeat(tokens[len(self.prompt) :, None], LIKELIEST_TOKENS, axis=1)
        return ScoredReply(tokens, likeliest, np.full(likeliest.shape, CERTAIN, np.float16))

    def keep_reply(self) -> None:
        """Store the reply if the user has asked for that, unless it has a salt or its tokens lack some of its input."""
        keep = self.options.model.memo.keep_reply
        has_reply = self.has_started and self.sequence.is_decoding and self.sequence.error is None
        is_whole = not self.options.cached_positions and not self.prompt.images
        if keep is not None and has_reply and is_whole and not self.options.only_prefills and not self.prompt.salt:
            keep(self.scored_reply())

    def update_prompt_cache(self) -> None:
        """Write the prompt and the reply so far into the caller's `prompt_cache`, if there is one."""
        cache = self.options.prompt_cache
        if cache is None or not self.has_valid_state or not self.sequence.is_decoding:
            return
        if cached_length(cache.whole[: len(cache.layers)]) != cache.length:
            return  # The caller has used the cache elsewhere meanwhile, and that text is the newer one.
        # mlx-lm's cache holds the last token too, but that one has not been through the target yet.
        state = self.sequence.state
        with engine_stream():
            state.discard_pass()
        prefill(self.options.model.target, state, self.sequence.tokens[len(state.tokens) :], step_size=1)
        with engine_stream():
            state.cache.copy_to(cache.layers)
        cache.whole[: len(cache.layers)] = cache.layers
