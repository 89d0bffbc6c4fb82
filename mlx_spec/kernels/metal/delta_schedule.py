"""The order in which delta_tree.metal runs the recurrence of Gated DeltaNet over the rows of a pass.

The kernel has one copy of the state in its registers, and takes a list of steps. A step is some actions, and the rows
that its convolution reads. Those are rows of the pass, numbered from 0, or rows that an earlier launch saved, numbered
-1, -2 and so on. The saved rows start with the convolution's window, and the nodes of the last pass follow.

All layers of a pass share one schedule, which is why the schedules are cached.
"""

from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx

from mlx_spec.kernels.metal.library import MIN_DEVICE_INPUT_SIZE

# The actions of a step, in the order in which they are done. delta_tree.metal has the same numbers.
STORE = 1  # write the state from the registers to memory
RELOAD = 2  # go back to the state that was stored
OUTPUT = 4  # write the row's output
ADVANCE = 8  # update the state with the row

Rows = tuple[int, ...]


@lru_cache(maxsize=64)
def tree_schedule(conv_width: int, accepted: Rows, parents: Rows) -> mx.array:
    """Return the schedule that commits the path `accepted` of the last pass, and then gives a tree's outputs.

    It stores the state at the end of that path. It saves the window at that point, and then all nodes of the tree.
    """
    steps: list[int] = []
    window = _saved_window(conv_width)
    for node in accepted:
        rows = (*window, -conv_width - node)
        steps += (ADVANCE, *rows)
        window = rows[1:]

    rows_of_nodes: list[Rows] = []
    for node, parent in enumerate(parents):
        earlier = window if parent < 0 else rows_of_nodes[parent][1:]
        rows_of_nodes.append((*earlier, node))
    for actions, node in _walk(parents):
        steps += (actions, *rows_of_nodes[node])
    return _pack(conv_width, steps, rows_to_save=(*window, *range(len(parents))))


@lru_cache(maxsize=4)
def chain_schedule(conv_width: int, length: int) -> mx.array:
    """Return the schedule that gives a chain's outputs, and then stores the state and saves the window at its end."""
    steps: list[int] = []
    window = _saved_window(conv_width)
    for node in range(length):
        rows = (*window, node)
        steps += (OUTPUT | ADVANCE, *rows)
        window = rows[1:]
    steps += (STORE, *rows)
    return _pack(conv_width, steps, rows_to_save=window)


def _saved_window(conv_width: int) -> Rows:
    return tuple(range(-1, -conv_width, -1))


def _walk(parents: Rows) -> list[tuple[int, int]]:
    """Return the actions and the node of each step of a depth-first walk, which starts by storing the state.

    A leaf does not change the state, so a node's leaves come before its other children. To enter a second branch, the
    walk reloads the stored state and advances through the branch's ancestors again.
    """
    leaves: list[list[int]] = [[] for _ in parents]
    branches: list[list[int]] = [[] for _ in parents]
    has_children = set(parents)
    for node in range(1, len(parents)):
        siblings = branches if node in has_children else leaves
        siblings[parents[node]].append(node)

    steps = [(STORE | OUTPUT | (ADVANCE if 0 in has_children else 0), 0)]

    def visit_children(path: Rows) -> None:
        for leaf in leaves[path[-1]]:
            steps.append((OUTPUT, leaf))
        for index, branch in enumerate(branches[path[-1]]):
            if index > 0:
                steps.append((RELOAD | ADVANCE, 0))
                steps.extend((ADVANCE, ancestor) for ancestor in path[1:])
            steps.append((OUTPUT | ADVANCE, branch))
            visit_children((*path, branch))

    visit_children((0,))
    return steps


def _pack(conv_width: int, steps: Sequence[int], rows_to_save: Rows) -> mx.array:
    """Return the kernel's input `schedule`. It is padded, so that a short one needs no compilation of its own."""
    step_count = len(steps) // (1 + conv_width)
    numbers = [step_count, len(rows_to_save), *steps, *rows_to_save]
    numbers += [0] * (MIN_DEVICE_INPUT_SIZE - len(numbers))
    return mx.array(numbers, mx.int32)
