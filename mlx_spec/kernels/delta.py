"""Gated DeltaNet (a linear attention) on a tree: its interface, and its reference implementation.

In place of a KV cache, each value head has a state matrix `S [value_dim, key_dim]`. One token's step is:

    u  = beta (v - g S k)    the update, with the write strength beta = sigmoid(b)
    S' = g S + u k^T         the next state, with the decay g = exp(-exp(a_log) softplus(a + dt_bias))
    o  = S' q                the output, which is then normalized and gated by z

q, k and v come from a short convolution over the node and its nearest ancestors. `a`, `b` and `z` come straight from
the input projection. The code uses these letters, as mlx-lm does.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm, swiglu
from mlx_spec.kernels.matrix import Norm

L2_EPS = 1e-6  # The epsilon in the L2 normalization of q and k.


@dataclass(frozen=True)
class DeltaSpec:
    """The sizes and weights of a Gated DeltaNet layer, apart from its input and output projections."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: mx.array  # [convolution width, channels]. The last row multiplies the node itself.
    a_log: mx.array  # [value_heads]
    dt_bias: mx.array  # [value_heads]
    norm: Norm  # The RMS norm of each head's output.

    @property
    def channels(self) -> int:
        """The number of channels that go through the convolution: those of q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """The convolution width, in tokens."""
        return self.conv.shape[0]


class DeltaState(Protocol):
    """One sequence's recurrent state in one layer.

    A pass does not advance the state: `commit` does, once the accepted path is known. Kernels write a state in place,
    so two sequences must never share one: use `fork`.
    """

    @property
    def can_rewind(self) -> bool:
        """Always false, because a step cannot be undone. Going back needs a cache checkpoint."""

    def commit(self, path: Sequence[int]) -> None:
        """Advance the state along `path`, the indices of nodes in the last pass, from the root down."""

    def fork(self) -> "DeltaState":
        """Return an independent copy of the committed state."""

    def export(self) -> tuple[mx.array, mx.array]:
        """Return a copy of the committed state, as the window and the matrices.

        The window, `[convolution width - 1, channels]`, holds the convolution's latest inputs. The matrices are `S`
        for each head, `[value_heads, value_dim, key_dim]`.
        """

    def restore(self, window: mx.array, matrices: mx.array) -> None:
        """Set the state to what `export` returned."""


class DeltaNet(Protocol):
    """One Gated DeltaNet layer without its projections.

    Each implementation accepts only the class of state that its own `new_state` returns.
    """

    def new_state(self) -> DeltaState:
        """Return the state of a sequence that has no tokens yet."""

    def __call__(self, x: mx.array, state: DeltaState, layout: TreeLayout) -> mx.array:
        """Run the rows of one sequence, each from the state that its ancestors lead to.

        Args:
            x: `[rows, qkv + z + b + a]`, straight from the projections.
            state: The sequence's state. It remembers this pass until its next `commit`.
            layout: The tree that the rows form.

        Returns:
            `[rows, value_heads * value_dim]`, normalized and gated: the input of the output projection.
        """


def window_after(window: mx.array, inputs: mx.array, path: Sequence[int]) -> mx.array:
    """Return the convolution's window after the rows `path` of `inputs` have been appended to `window`.

    `inputs` may be wider than `window`. Only its first channels are used.
    """
    length, channels = window.shape
    newest = inputs[mx.array(list(path[-length:])), :channels]
    if len(path) >= length:
        return newest
    return mx.concatenate([window[len(path) :], newest])


class _StepInputs(NamedTuple):
    """The inputs of the recurrence, each `[rows, heads, ...]`, in the order of mlx-lm's `gated_delta_update`."""

    q: mx.array
    k: mx.array
    v: mx.array
    a: mx.array
    b: mx.array


def _run_chain(spec: DeltaSpec, steps: _StepInputs, matrices: mx.array) -> tuple[mx.array, mx.array]:
    """Run mlx-lm's recurrence over consecutive rows, and return their outputs and the matrices after the last."""
    batched = [array[None] for array in steps]
    outputs, final_matrices = gated_delta_update(*batched, spec.a_log, spec.dt_bias, matrices[None])
    return outputs[0], final_matrices[0]


def _solve_tree(spec: DeltaSpec, steps: _StepInputs, matrices: mx.array, layout: TreeLayout) -> mx.array:
    """Return the outputs of a tree's nodes, `[rows, value_heads, value_dim]`, without forming a state for each node.

    With `c` the sum of `log g` from the root, and `j` running over the ancestors of node `t`:

        u_t = beta_t (v_t - exp(c_t) S k_t - sum_j exp(c_t - c_j) (k_j . k_t) u_j)
        o_t = exp(c_t) S q_t + sum_{j and t} exp(c_t - c_j) (k_j . q_t) u_j
    """
    # From here on, the first axis is the value head and the second is the node.
    q, k, v, a, b = (array.astype(mx.float32).swapaxes(0, 1) for array in steps)
    repeats = spec.value_heads // spec.key_heads
    q = mx.repeat(q, repeats, axis=0)
    k = mx.repeat(k, repeats, axis=0)

    log_g = -mx.exp(spec.a_log)[:, None] * mx.logaddexp(a + spec.dt_bias[:, None], 0)
    c = mx.where(layout.mask, log_g[:, None], 0).sum(axis=-1, keepdims=True)
    decays = mx.exp(mx.where(layout.mask, c - c.swapaxes(1, 2), -mx.inf))
    beta = mx.sigmoid(b)[..., None]

    k_and_q = mx.concatenate([k, q], axis=1)
    state_times_k, state_times_q = mx.split(k_and_q @ matrices.swapaxes(1, 2), 2, axis=1)
    k_dot_k, q_dot_k = mx.split(k_and_q @ k.swapaxes(1, 2), 2, axis=1)

    # The equations for u are a triangular system. Each iteration makes the nodes of one more depth exact.
    coupling = mx.tril(beta * decays * k_dot_k, k=-1)
    uncoupled = beta * (v - mx.exp(c) * state_times_k)
    u = uncoupled
    for _ in range(layout.height):
        u = mx.addmm(uncoupled, coupling, u, alpha=-1.0)
    outputs = mx.exp(c) * state_times_q + (decays * q_dot_k) @ u
    return outputs.swapaxes(0, 1)


class ReferenceDeltaState:
    """A `DeltaState` that holds the window and the matrices as `export` returns them.

    A commit replaces the two arrays and never writes to them, so `fork` is a shallow copy. A fork that is taken between
    a pass and its commit can commit any path of that pass, whatever the original does in the meantime.
    """

    can_rewind = False

    def __init__(self, spec: DeltaSpec, dtype: mx.Dtype) -> None:
        self.window = mx.zeros((spec.conv_width - 1, spec.channels), dtype)
        self.matrices = mx.zeros((spec.value_heads, spec.value_dim, spec.key_dim))
        # Each pass leaves a function here, which takes a path and returns the window and the matrices at its end.
        self.after: Callable[[Sequence[int]], tuple[mx.array, mx.array]] | None = None

    def commit(self, path: Sequence[int]) -> None:
        if path and self.after is not None:
            self.window, self.matrices = self.after(path)
        self.after = None

    def fork(self) -> "ReferenceDeltaState":
        return copy.copy(self)

    def export(self) -> tuple[mx.array, mx.array]:
        return self.window, self.matrices

    def restore(self, window: mx.array, matrices: mx.array) -> None:
        self.window = window.astype(self.window.dtype)
        self.matrices = matrices.astype(mx.float32)


class ReferenceDeltaNet:
    """The reference implementation of `DeltaNet`. A chain runs mlx-lm's recurrence, and a tree a closed form of it."""

    def __init__(self, spec: DeltaSpec, dtype: mx.Dtype) -> None:
        self._spec = spec
        self._dtype = dtype

    def new_state(self) -> ReferenceDeltaState:
        return ReferenceDeltaState(self._spec, self._dtype)

    def __call__(self, x: mx.array, state: DeltaState, layout: TreeLayout) -> mx.array:
        assert isinstance(state, ReferenceDeltaState)
        spec = self._spec
        rows, width = x.shape
        qkv, z, b, a = mx.split(x, [spec.channels, width - 2 * spec.value_heads, width - spec.value_heads], axis=1)
        # A fork shares `state_after`, so that function must not look at `state`, which may have moved on.
        window_before, matrices_before = state.export()
        q, k, v = self._convolve(qkv, window_before, layout)
        steps = _StepInputs(q, k, v, a, b)
        if layout.is_chain:
            outputs, matrices_after_chain = _run_chain(spec, steps, matrices_before)
        else:
            outputs = _solve_tree(spec, steps, matrices_before, layout)
            matrices_after_chain = None

        def state_after(path: Sequence[int]) -> tuple[mx.array, mx.array]:
            window = window_after(window_before, qkv, path)
            if matrices_after_chain is not None and len(path) == rows:
                return window, matrices_after_chain
            nodes = mx.array(list(path))
            steps_on_path = _StepInputs(*(array[nodes] for array in steps))
            _, matrices = _run_chain(spec, steps_on_path, matrices_before)
            return window, matrices

        state.after = state_after
        gate = z.reshape(outputs.shape).astype(mx.float32)
        gated = swiglu(gate, rms_norm(outputs, spec.norm))
        return gated.astype(self._dtype).reshape(rows, -1)

    def _convolve(self, qkv: mx.array, window: mx.array, layout: TreeLayout) -> tuple[mx.array, mx.array, mx.array]:
        """Return q, k and v, each `[rows, heads, dim]`, after the convolution, SiLU, and the L2 norm of q and k."""
        spec = self._spec
        rows = qkv.shape[0]
        history = mx.concatenate([window, qkv])[layout.conv_indices(spec.conv_width)]
        convolved = (history.astype(mx.float32) * spec.conv).sum(axis=1)
        activated = (convolved * mx.sigmoid(convolved)).astype(self._dtype)

        key_channels = spec.key_heads * spec.key_dim
        q, k, v = mx.split(activated, [key_channels, 2 * key_channels], axis=1)
        q = q.reshape(rows, spec.key_heads, -1)
        k = k.reshape(rows, spec.key_heads, -1)
        q, k = normalize_qk(q, k, inv_scale=spec.key_dim**-0.5, eps=L2_EPS)
        return q, k, v.reshape(rows, spec.value_heads, -1)
