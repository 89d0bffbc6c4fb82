"""Gated DeltaNet on a tree, and its plain-MLX twin.

Each value head has a state `S [Dv, Dk]`. A step is `u = beta (v - g S k)`, `S' = g S + u k^T`, `o = S' q`,
where q, k and v come from a short convolution over the node and its nearest ancestors.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import rms_norm, swiglu
from mlx_spec.kernels.matrix import Norm

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: mx.array  # [taps, channels]; the last tap multiplies the node itself
    a_log: mx.array  # [value_heads]: log g = -exp(a_log) * softplus(a + dt_bias)
    dt_bias: mx.array  # [value_heads]
    norm: Norm  # of each head's output

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def taps(self) -> int:
        return self.conv.shape[0]


class DeltaState(Protocol):
    """One sequence's state in one layer. Kernels write it in place, so it is never shared."""

    def commit(self, path: Sequence[int]) -> None:
        """Advance along the nodes `path` of the last pass."""

    @property
    def can_rewind(self) -> bool:
        """Never."""

    def fork(self) -> "DeltaState":
        """A copy of what has been committed."""

    def export(self) -> tuple[mx.array, mx.array]:
        """A copy of the convolution's last inputs `[taps - 1, channels]`, and of `S [value_heads, Dv, Dk]`."""

    def restore(self, window: mx.array, matrices: mx.array) -> None: ...


class DeltaNet(Protocol):
    def new_state(self) -> DeltaState: ...

    def __call__(self, x: mx.array, state: Any, layout: TreeLayout) -> mx.array:
        """One sequence's normed and gated outputs. `x` is `[rows, qkv + z + b + a]`, from the projections."""


def window_after(window: mx.array, inputs: mx.array, path: Sequence[int]) -> mx.array:
    """The convolution's saved inputs once the rows `path` of `inputs` have followed `window`."""
    saved = window.shape[0]
    newest = inputs[mx.array(list(path[-saved:])), : window.shape[1]]
    return newest if len(path) >= saved else mx.concatenate([window[len(path) :], newest])


class _Steps(NamedTuple):
    """In the order of mlx-lm's `gated_delta_update`, each `[rows, heads, ...]`."""

    q: mx.array
    k: mx.array
    v: mx.array
    a: mx.array
    b: mx.array


def _advance(spec: DeltaSpec, steps: _Steps, matrices: mx.array) -> tuple[mx.array, mx.array]:
    outputs, after = gated_delta_update(*(part[None] for part in steps), spec.a_log, spec.dt_bias, matrices[None])
    return outputs[0], after[0]


class ReferenceDeltaState:
    can_rewind = False

    def __init__(self, spec: DeltaSpec, dtype: mx.Dtype) -> None:
        self.window = mx.zeros((spec.taps - 1, spec.channels), dtype)
        self.matrices = mx.zeros((spec.value_heads, spec.value_dim, spec.key_dim))
        # Left by each pass: from a path to the window and matrices at its end.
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
        self.window, self.matrices = window.astype(self.window.dtype), matrices.astype(mx.float32)


class ReferenceDeltaNet:
    """The twin of the DeltaNet kernels. A chain takes mlx-lm's own steps, and a tree a closed form."""

    def __init__(self, spec: DeltaSpec, dtype: mx.Dtype) -> None:
        self._spec, self._dtype = spec, dtype

    def new_state(self) -> ReferenceDeltaState:
        return ReferenceDeltaState(self._spec, self._dtype)

    def __call__(self, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout) -> mx.array:
        spec, rows, heads = self._spec, x.shape[0], self._spec.value_heads
        raw, z, b, a = mx.split(x, [spec.channels, x.shape[1] - 2 * heads, x.shape[1] - heads], axis=1)
        history = mx.concatenate([state.window, raw])[layout.windows(spec.taps)]
        mixed = (history.astype(mx.float32) * spec.conv).sum(axis=1)
        keys = spec.key_heads * spec.key_dim
        q, k, v = mx.split((mixed * mx.sigmoid(mixed)).astype(self._dtype), [keys, 2 * keys], axis=1)
        q, k = (part.reshape(rows, spec.key_heads, -1) for part in (q, k))
        q, k = normalize_qk(q, k, inv_scale=spec.key_dim**-0.5, eps=L2_EPS)
        steps = _Steps(q, k, v.reshape(rows, heads, -1), a, b)
        if layout.is_chain:
            outputs, at_end = _advance(spec, steps, state.matrices)
        else:
            outputs = self._solve(steps, state.matrices, layout)

        def after(path: Sequence[int]) -> tuple[mx.array, mx.array]:
            window = window_after(state.window, raw, path)
            if layout.is_chain and len(path) == rows:
                return window, at_end
            nodes = mx.array(list(path))
            return window, _advance(spec, _Steps(*(part[nodes] for part in steps)), state.matrices)[1]

        state.after = after
        gate = z.reshape(outputs.shape).astype(mx.float32)
        return swiglu(gate, rms_norm(outputs, spec.norm)).astype(self._dtype).reshape(rows, -1)

    def _solve(self, steps: _Steps, matrices: mx.array, layout: TreeLayout) -> mx.array:
        """With `c` the sum of `log g` from the root, and `j` running over the ancestors of `t`:

        u_t = beta_t (v_t - exp(c_t) S k_t - sum_j exp(c_t - c_j) (k_j . k_t) u_j)
        o_t = exp(c_t) S q_t + sum_{j and t} exp(c_t - c_j) (k_j . q_t) u_j
        """
        spec = self._spec
        q, k, v, a, b = (part.astype(mx.float32).swapaxes(0, 1) for part in steps)
        q, k = (mx.repeat(part, spec.value_heads // spec.key_heads, axis=0) for part in (q, k))
        log_g = -mx.exp(spec.a_log)[:, None] * mx.logaddexp(a + spec.dt_bias[:, None], 0)
        c = mx.where(layout.mask, log_g[:, None], 0).sum(axis=-1, keepdims=True)
        decays = mx.exp(mx.where(layout.mask, c - c.swapaxes(1, 2), -mx.inf))
        beta = mx.sigmoid(b)[..., None]
        both = mx.concatenate([k, q], axis=1)
        recalled_k, recalled_q = mx.split(both @ matrices.swapaxes(1, 2), 2, axis=1)
        gram_k, gram_q = mx.split(both @ k.swapaxes(1, 2), 2, axis=1)
        coupling = mx.tril(beta * decays * gram_k, -1)
        u = known = beta * (v - mx.exp(c) * recalled_k)
        for _ in range(layout.height):  # each turn settles the nodes of one more depth
            u = mx.addmm(known, coupling, u, alpha=-1.0)
        return (mx.exp(c) * recalled_q + (decays * gram_q) @ u).swapaxes(0, 1)
