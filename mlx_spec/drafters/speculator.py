"""DFlash, Weaver and lookup together, as the one drafter that the engine sees."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.drafters.builder import MAX_CHILDREN, Candidate, grow, merge, prune
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.lookup import Lookup
from mlx_spec.drafters.shortlist import ShortHead, Shortlist
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import Wanted
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.sampling import log_softmax

SHORTEST_BLOCK = 8  # rows beyond the tree's depth still inform those before them, but cost as much
UNREAD_LIMIT = 256  # positions whose features may wait for the next draft


@dataclass(frozen=True)
class Speculator:
    backend: Backend
    dflash: DFlash | None = None
    weaver: Weaver | None = None
    shortlist: Shortlist | None = None
    lookup: bool = False
    exact: bool = False  # search for the very best tree, whatever that costs

    @property
    def taps(self) -> Sequence[int]:
        return () if self.dflash is None else self.dflash.config.taps

    def start(self) -> "SpeculatorState":
        return SpeculatorState(self)


class SpeculatorState:
    def __init__(self, speculator: Speculator) -> None:
        self._speculator = speculator
        self._stores = [] if speculator.dflash is None else speculator.dflash.new_stores()
        self._lookup = Lookup() if speculator.lookup else None
        self._head = speculator.shortlist and ShortHead(speculator.shortlist)
        self._unread: list[mx.array] = []
        self._final: mx.array | None = None

    def fork(self) -> "SpeculatorState":
        other = copy.copy(self)
        other._stores, other._unread = [store.fork() for store in self._stores], list(self._unread)
        other._lookup = self._lookup and Lookup()
        other._head = self._speculator.shortlist and ShortHead(self._speculator.shortlist)
        return other

    def observe(self, features: mx.array, final: mx.array) -> None:
        self._unread.append(features)
        self._final = final[-1:]
        if sum(part.shape[0] for part in self._unread) >= UNREAD_LIMIT:
            self._read_features()
            mx.eval([store.buffers for store in self._stores])

    def propose(self, tokens: Sequence[int], wanted: Wanted) -> Tree:
        root, dflash = Candidate(tokens[-1]), self._speculator.dflash
        if dflash is not None and self._final is not None:
            root = self._draft(dflash, self._final, tokens, wanted)
        if self._lookup is not None:
            merge(root, self._lookup.continuation(tokens, wanted.max_depth))
        return prune(root, wanted.size)

    def _read_features(self) -> None:
        if self._unread and self._speculator.dflash is not None:
            self._speculator.dflash.extend(self._stores, mx.concatenate(self._unread))
        self._unread = []

    def _draft(self, dflash: DFlash, final: mx.array, tokens: Sequence[int], wanted: Wanted) -> Candidate:
        size, max_depth, position, sampling = wanted
        backend, weaver, anchor = self._speculator.backend, self._speculator.weaver, tokens[-1]
        self._read_features()
        rows = dflash.config.block_size
        if not self._speculator.exact:
            rows = min(rows, max(SHORTEST_BLOCK, max_depth + 1))
        hidden = dflash.block(self._stores, anchor, rows)[1:]
        if weaver is not None:
            hidden = hidden[: weaver.config.max_depth]
        pool = max(size, 4 * MAX_CHILDREN) if weaver is None else weaver.config.pool_size
        if self._head is not None and not self._speculator.exact and self._head.suits(tokens):
            logits = dflash.config.finish_logits(self._head(hidden[:max_depth]))
            columns, logprobs = backend.top_k(logits, min(pool, logits.shape[1]))
            ids = self._head.ids[columns]
        else:
            ids, logprobs = backend.top_k(dflash.logits(hidden[:max_depth]), min(pool, dflash.config.vocab_size))
        backend.submit(ids)
        if sampling.temperature:
            # The target will add this same noise, so it says which of several likely tokens will be picked.
            keys = sampling.keys(range(position + 1, position + 1 + ids.shape[0]))
            logprobs = log_softmax(logprobs + sampling.temperature * backend.gumbel(ids, keys))
        if weaver is None:
            return grow(backend, anchor, ids, lambda wave: logprobs[wave.depths], size, self._speculator.exact)
        return grow(backend, anchor, ids, weaver.scorer(final, hidden, ids, logprobs), size, self._speculator.exact)
