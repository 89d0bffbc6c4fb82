"""A model that is split over several processes (ranks) by tensor parallelism.

Rank 0, the leader, runs the engine: it drafts, samples and schedules. The other ranks, the followers, only run the
commands that it broadcasts. So no rounding, timing or keystroke can make the ranks diverge.

A command is a JSON list of a name and its arguments. `_Follower.run` lists them all.
"""

import json
import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_spec.engine.cache import FULL_CACHE, CacheCheckpoint, CacheSettings
from mlx_spec.engine.protocols import VerifyInput, VerifyOutput
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.targets.wrapped.detect import wrap
from mlx_spec.targets.wrapped.target import WrappedCache, WrappedTarget

WORD_BYTES = 4  # messages are sent as int32 words
# The first transfer of a message has this many words, enough for its length and all the commands of a usual round.
FIRST_TRANSFER_WORDS = 256
# The key in `CacheCheckpoint.states` for the handle of the followers' checkpoint. No layer has this index.
REMOTE_HANDLE_KEY = -1
REST_SECONDS = 0.1  # This is also the longest that the first pass after a pause has to wait.

RankCommand = tuple[object, ...]


class RankLost(MlxSpecError):
    """The model cannot run any more."""


def _evaluate(arrays: object) -> None:
    """Evaluate arrays that depend on the other ranks."""
    try:
        mx.eval(arrays)
    except RuntimeError as error:
        raise RankLost(f"Another rank has stopped ({first_line(error)}). Launch the model again.") from error


def sum_over_ranks(values: np.ndarray, group: mx.distributed.Group) -> np.ndarray:
    total = mx.distributed.all_sum(mx.array(values), group=group, stream=mx.cpu)
    _evaluate(total)
    return np.array(total)


def _broadcast(group: mx.distributed.Group, commands: list[RankCommand] | None = None) -> list[Any]:
    """Return the leader's `commands`, as parsed JSON, on every rank. The followers pass none.

    MLX has no broadcast, so this is a sum to which the followers add zeros. All ranks have to add arrays of one size.
    The first transfer therefore has a fixed size, and starts with the length of the JSON. A second carries any rest.
    """
    payload = b"" if commands is None else json.dumps(commands, separators=(",", ":")).encode()
    padded = payload.ljust(_words_for(len(payload)) * WORD_BYTES)
    words = np.array([len(payload), *np.frombuffer(padded, np.int32)], np.int32)

    received = sum_over_ranks(_zero_padded(words[:FIRST_TRANSFER_WORDS], FIRST_TRANSFER_WORDS), group)
    payload_bytes = int(received[0])
    remaining_words = 1 + _words_for(payload_bytes) - FIRST_TRANSFER_WORDS
    if remaining_words > 0:
        rest = sum_over_ranks(_zero_padded(words[FIRST_TRANSFER_WORDS:], remaining_words), group)
        received = np.append(received, rest)
    return json.loads(received[1:].tobytes()[:payload_bytes])


def _words_for(byte_count: int) -> int:
    return math.ceil(byte_count / WORD_BYTES)


def _zero_padded(words: np.ndarray, size: int) -> np.ndarray:
    return np.pad(words, (0, size - len(words)))


def _verify_in_step(target: WrappedTarget, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
    """Run this rank's share of a pass, and evaluate all of it at once.

    Nothing may stay lazy: if one rank put off a sum over the ranks, the others would hang in it.
    """
    outputs = []
    for part in inputs:
        assert isinstance(part.cache, WrappedCache)
        (output,) = WrappedTarget.verify(target, [part])  # not `Leader.verify`, which would broadcast again
        _evaluate([output, part.cache.written_arrays()])
        outputs.append(output)
    return outputs


@dataclass(eq=False)
class RemoteHandle:
    """The leader's reference to a cache or a cache checkpoint that each follower holds."""

    id: int


class FollowerLink:
    """The leader's connection to the followers. Commands are queued, and go out together with the next pass."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self._group = group
        self._handle_ids = count()
        self._queued: list[RankCommand] = []
        self.is_in_step = True  # false if a pass broke off, after which the followers would misread any message
        self.last_pass_at = time.monotonic()

    def queue(self, *command: object) -> None:
        self._queued.append(command)

    def send(self, *command: object) -> None:
        """Broadcast the queued commands, followed by this one."""
        commands = [*self._queued, command]
        self._queued = []
        _broadcast(self._group, commands)

    def prepare_kernels(self) -> None:
        """Have the followers prepare the kernels that their passes so far have needed, and wait until they have."""
        with engine_stream(), self.exchanging():
            self.send("prepare kernels")
            self.send("rest")  # A follower receives this only once it is done.

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Mark a block in which the ranks exchange data. If it breaks off, no later one may begin."""
        if not self.is_in_step:
            raise RankLost("Another rank has stopped, or is out of step. Launch the model again.")
        self.is_in_step = False
        yield
        self.is_in_step = True

    @contextmanager
    def resting_when_idle(self) -> Iterator[None]:
        """Tell the followers to sleep whenever there is no pass for them, as while a chat waits for its user.

        A follower waits for a command within a sum over the ranks, and MLX's backends poll there with a whole core.
        """
        has_ended = threading.Event()

        def send_rests() -> None:
            with suppress(RankLost):  # The watchdog or the next pass reports that.
                while not has_ended.wait(REST_SECONDS):
                    with engine_stream():
                        if time.monotonic() - self.last_pass_at >= REST_SECONDS:
                            with self.exchanging():
                                _broadcast(self._group, [("rest",)])

        thread = threading.Thread(target=send_rests, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def create_remote(self, name: str, *arguments: object) -> RemoteHandle:
        """Queue a command by which the followers create an object. They keep it for as long as the handle lives."""
        handle = RemoteHandle(next(self._handle_ids))
        self.queue(name, handle.id, *arguments)
        weakref.finalize(handle, self.queue, "drop", handle.id)
        return handle


@dataclass(kw_only=True)
class LeaderCache(WrappedCache):
    """The leader's cache for one sequence. It has the followers repeat each operation on their own caches."""

    link: FollowerLink
    handle: RemoteHandle

    def commit(self, path: Sequence[int]) -> None:
        self.link.queue("commit", self.handle.id, list(path))
        super().commit(path)

    def quantize(self, group_size: int, bits: int) -> None:
        self.link.queue("quantize", self.handle.id, group_size, bits)
        super().quantize(group_size, bits)

    def fork(self, checkpoint: CacheCheckpoint | None = None) -> Self:
        other = super().fork()
        other.handle = self.link.create_remote("fork", self.handle.id)
        if checkpoint is not None:
            other.rewind(checkpoint)
        return other

    def checkpoint(self) -> CacheCheckpoint:
        checkpoint = super().checkpoint()
        checkpoint.states[REMOTE_HANDLE_KEY] = self.link.create_remote("checkpoint", self.handle.id)
        return checkpoint

    def rewind(self, checkpoint: CacheCheckpoint) -> None:
        checkpoint_id = None  # a checkpoint without states is only a length, and has no remote counterpart
        if checkpoint.states:
            remote_checkpoint = checkpoint.states[REMOTE_HANDLE_KEY]
            assert isinstance(remote_checkpoint, RemoteHandle)
            checkpoint_id = remote_checkpoint.id
        self.link.queue("rewind", self.handle.id, checkpoint.length, checkpoint_id)
        super().rewind(checkpoint)


@dataclass(kw_only=True)
class LeaderTarget(WrappedTarget):
    """The target of rank 0. It has the followers run each pass along with it."""

    link: FollowerLink = field(repr=False)
    can_run_ahead = False  # The followers get each pass's tokens from the host.
    prefills_faster_without_logits = False

    def make_cache(self, settings: CacheSettings = FULL_CACHE) -> LeaderCache:
        local_cache = super().make_cache(settings)
        handle = self.link.create_remote("new", settings.max_kv_size)
        return LeaderCache(**vars(local_cache), link=self.link, handle=handle)

    def verify(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        encoded_inputs = []
        for cache, tree, scored, target_layer_ids, *_ in inputs:
            assert isinstance(cache, LeaderCache)
            encoded_inputs.append((cache.handle.id, tree.tokens, tree.parents, scored, list(target_layer_ids)))
        with self.link.exchanging():
            self.link.send("verify", *encoded_inputs)
            outputs = _verify_in_step(self, inputs)
        self.link.last_pass_at = time.monotonic()
        return outputs


class _Follower:
    """Runs the leader's commands, and holds the objects that they create by the ids of their remote handles."""

    def __init__(self, target: WrappedTarget) -> None:
        self._target = target
        self._caches: dict[int, WrappedCache] = {}
        self._checkpoints: dict[int, CacheCheckpoint] = {}

    def run(self, command: list[Any]) -> None:
        match command:
            case ["verify", *encoded_inputs]:
                self._verify(encoded_inputs)
            case ["prepare kernels"]:
                self._target.backend.prepare_kernels()
            case ["rest"]:
                time.sleep(REST_SECONDS)
            case ["commit", cache_id, path]:
                self._caches[cache_id].commit(path)
            case ["quantize", cache_id, group_size, bits]:
                self._caches[cache_id].quantize(group_size, bits)
            case ["new", new_id, max_kv_size]:
                self._caches[new_id] = self._target.make_cache(CacheSettings(max_kv_size=max_kv_size))
            case ["fork", new_id, cache_id]:
                self._caches[new_id] = self._caches[cache_id].fork()
            case ["checkpoint", new_id, cache_id]:
                self._checkpoints[new_id] = self._caches[cache_id].checkpoint()
            case ["rewind", cache_id, length, None]:
                self._caches[cache_id].rewind(CacheCheckpoint(length, states={}))
            case ["rewind", cache_id, _, checkpoint_id]:
                self._caches[cache_id].rewind(self._checkpoints[checkpoint_id])
            case ["drop", handle_id] if handle_id in self._caches:
                del self._caches[handle_id]
            case ["drop", handle_id]:
                del self._checkpoints[handle_id]
            case _:
                raise MlxSpecError("Rank 0 sent an unknown command. Install the same mlx-spec on all machines.")

    def _verify(self, encoded_inputs: list[Any]) -> None:
        inputs = []
        for cache_id, tokens, parents, scored, target_layer_ids in encoded_inputs:
            tree = Tree(tokens, parents, logprobs=[])
            inputs.append(VerifyInput(self._caches[cache_id], tree, scored, target_layer_ids))
        _verify_in_step(self._target, inputs)


def follow(target: WrappedTarget, group: mx.distributed.Group) -> None:
    """Run the leader's commands on this rank's shard of the model, until the leader sends "stop"."""
    follower = _Follower(target)
    with engine_stream():
        while True:
            for command in _broadcast(group):
                if command == ["stop"]:
                    return
                follower.run(command)


def shard(model: nn.Module, backend: Backend, group: mx.distributed.Group) -> WrappedTarget:
    """Split a model with mlx-lm's own sharding, and wrap this rank's shard. Every rank has to call this.

    Args:
        model: A model whose weights are still lazy. It is changed in place.
        backend: The backend that this rank runs on.
        group: The ranks that share the model.

    Returns:
        A `LeaderTarget` on rank 0, and on the other ranks a target to pass to `follow`.
    """
    _shard_weights(model, group)

    def passed_on_all_ranks(passed: bool) -> bool:
        ranks_that_passed = sum_over_ranks(np.array([passed], np.int32), group)
        return int(ranks_that_passed[0]) == group.size()

    target = wrap(model, backend.for_wrapped_target(), agree=passed_on_all_ranks)
    if not isinstance(target, WrappedTarget):
        raise MlxSpecError(
            "This model cannot verify drafts, so mlx-spec cannot split it over several ranks. Run it with mlx-lm."
        )
    if group.rank() != 0:
        return target
    attributes = {attribute.name: getattr(target, attribute.name) for attribute in fields(target)}
    return LeaderTarget(**attributes, link=FollowerLink(group))


def _shard_weights(model: nn.Module, group: mx.distributed.Group) -> None:
    """Keep only this rank's share of the weights. The head stays whole, since the drafter uses it too."""
    if not hasattr(model, "shard"):
        raise MlxSpecError("mlx-lm cannot split this architecture over several ranks. Run it on one machine.")
    whole_heads = [(owner, owner["lm_head"]) for owner in model.modules() if "lm_head" in owner]
    try:
        model.shard(group)
    except (AssertionError, ValueError) as error:
        advice = "Use a number of ranks that divides its number of attention heads"
        raise MlxSpecError(f"This model cannot be split in {group.size()} ({first_line(error)}). {advice}.") from error
    for owner, head in whole_heads:
        owner["lm_head"] = head
        owner.sharding_group = None
