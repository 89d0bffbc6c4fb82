"""The nodes that may become part of a draft tree, on the host."""

from collections.abc import Callable

from mlx_spec.engine.tree import Origin
from mlx_spec.kernels.frontier import Expansions

FROM_DRAFTER = Origin()


class Candidate:
    """A node that may become part of the draft tree. `logprob` is its log-probability given its parent.

    A search records hundreds of candidates, and the GPU waits while a few of them are made into a tree. So a node's
    children are made only when they are first asked for, by calling `find_children` with `number`.
    """

    __slots__ = ("_children", "_find_children", "_number", "logprob", "origin", "token")

    def __init__(
        self,
        token: int,
        logprob: float = 0.0,
        number: int = 0,
        find_children: Callable[[int], list["Candidate"]] | None = None,
    ) -> None:
        self.token = token
        self.logprob = logprob
        self.origin = FROM_DRAFTER
        self._number = number
        self._find_children = find_children
        self._children: list[Candidate] | None = None

    @property
    def children(self) -> list["Candidate"]:
        if self._children is None:
            self._children = [] if self._find_children is None else self._find_children(self._number)
        return self._children

    @children.setter
    def children(self, children: list["Candidate"]) -> None:
        self._children = children


class SearchResult:
    """What a search has recorded, as linked candidates. A candidate has its number in `Expansions`, and the root -1."""

    def __init__(self, expansions: Expansions) -> None:
        self._expansions = expansions
        self._nodes_by_number = {number: node for node, number in enumerate(expansions.child_numbers.tolist())}
        self._nodes_by_number[-1] = 0  # Padding nodes and wrong guesses have this number too.

    def root(self, token: int) -> Candidate:
        """Return the root, from which all candidates can be reached."""
        return Candidate(token, number=-1, find_children=self._children)

    def _children(self, number: int) -> list[Candidate]:
        node = self._nodes_by_number.get(number)
        if node is None:  # This candidate was never expanded.
            return []
        tokens = self._expansions.tokens[node].tolist()
        logprobs = self._expansions.logprobs[node].tolist()
        first = node * len(tokens)
        find_children = self._children
        return [Candidate(token, logprobs[index], first + index, find_children) for index, token in enumerate(tokens)]
