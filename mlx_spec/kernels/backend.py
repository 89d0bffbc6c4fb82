"""`Backend`, the interface between the layers of a model and the kernels."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Self

import mlx.core as mx

from mlx_spec.kernels.activation import Activation, activate, soft_cap
from mlx_spec.kernels.attention import Attention, AttentionSpec, ReferenceAttention, index_scores
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec, ReferenceDeltaNet
from mlx_spec.kernels.experts import Experts, ExpertsSpec, ReferenceExperts
from mlx_spec.kernels.frontier import Frontier, Guessing, ReferenceFrontier
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.kernels.linear import EmbeddingTable, JoinedLinear, Linear, ReferenceLinear, rms_norm, stored_matrix
from mlx_spec.kernels.matrix import Matrix, Norm, stack
from mlx_spec.kernels.rescoring import ReferenceRescorer, Rescorer
from mlx_spec.kernels.rotation import RotatedLinear, between_rotations
from mlx_spec.kernels.sampling import SamplingParams, argmax, gumbel, sample, top_k
from mlx_spec.kernels.stream import give_way
from mlx_spec.kernels.tower import TowerOps
from mlx_spec.kernels.transformer import FusedLayer, TransformerLayer

ModelPart = Matrix | AttentionSpec | DeltaSpec | ExpertsSpec  # a piece of a model that may need a kernel

# The name of MLX's setting that lets a GPU multiply float32 with only ten bits of mantissa.
TF32 = "MLX_ENABLE_TF32"

# A CPU's matmuls reach their full speed with a few dozen rows, and a GPU's need a few hundred.
CPU_PREFILL_BUDGET = 64
GPU_PREFILL_BUDGET = 256

IDLE_SECONDS = 2.0  # A chat or a server calls `tune_once` each time that it has had nothing to do for so long.


class Backend:
    """Builds the layers of a model from its weights, and runs the operations that have no weights.

    A model never calls a kernel by name. While it loads, it hands its weights to `linear`, `attention` and the like,
    and keeps the callables that they return. While it runs, it calls those, and methods such as `sample`.

    This class is also the `mlx` backend, in which every operation is the reference implementation. `CpuBackend` and
    `MetalBackend` override the methods for which they have a kernel, and fall back on these for the shapes and
    formats that their kernels do not cover.

    Attributes:
        name: The name that the `backend` option takes.
        setup: A description of the device and of the kernels in use, where these can differ between two runs of one
            release. It is part of the key under which a drafter's probe result is saved.
        compiles_kernels: Whether kernels are compiled at run time, so that a model needs a warm-up.
        narrows_kv_cache: Whether a KV cache may be in float16 although the activations have a wider range.
        first_draft_budget: The nodes that `tree_size="auto"` drafts at first. From there, auto ranges from 1
            to 32 by what it measures. A value of 1 means that auto never drafts on this backend.
        overlaps_python: Whether the device works while Python does, so that it pays to queue the next round early.
        prefers_wide_steps: Whether a drafter's step costs about the same for 16 nodes as for one, as on a GPU. A draft
            tree is then grown in a few wide steps, and otherwise with as few nodes as possible.
        prefill_budget: The prompt tokens in a round while other requests are decoding, and have to wait for them.
        dtype: The type of the activations.
        precise: Whether to compute in full float32, with no 16-bit or int8 activations and no TF32.
        exact: Whether a row's result must be the same, bit for bit, whatever other rows are in its pass.
    """

    name = "mlx"
    setup = ""
    compiles_kernels = False
    narrows_kv_cache = False
    first_draft_budget = 8
    overlaps_python = False
    prefers_wide_steps = False
    prefill_budget = CPU_PREFILL_BUDGET

    def __init__(self, dtype: mx.Dtype = mx.float32, precise: bool = False, exact: bool = False) -> None:
        self.dtype = mx.float32 if precise else dtype
        self.precise = precise
        self.exact = exact

    # These methods choose the precision in which a model runs.

    def as_precise(self) -> Self:
        """Return a copy of this backend that is `precise`."""
        other = copy.copy(self)
        other.dtype = mx.float32
        other.precise = True
        return other

    def for_target(self, parts: Iterable[ModelPart]) -> Self:
        """Return the backend for a native model made of `parts`. It may be more precise if a part has no kernel."""
        return self

    def for_wrapped_target(self) -> Self:
        """Return the backend for a wrapped model, in which mlx-lm's code runs all operations that we do not replace."""
        return self

    def for_drafter(self) -> Self:
        """Return the backend for a drafter, which uses bfloat16 in place of float16.

        A drafter's inputs come from the target's residual stream, which can overflow float16.
        """
        other = copy.copy(self)
        other.dtype = mx.bfloat16 if self.dtype == mx.float16 else self.dtype
        other.exact = False  # A draft never decides a token.
        return other

    def in_float16(self) -> Self | None:
        """Return a copy of this backend in float16, if the device is faster in that type than in the present one."""
        return None

    def for_check(self) -> "Backend":
        """Return the backend on which the layers of a native model are compared with mlx-lm's when it loads."""
        return self.as_precise()

    # These methods control evaluation.

    def submit(self, x: mx.array | list[mx.array]) -> None:
        """Start computing `x` while Python builds the rest of the graph, if the device can work beside Python.

        This is only a hint. The caller must still evaluate `x`, or something that depends on it.
        """
        if self.overlaps_python and not self.is_dry_run:
            mx.async_eval(x)

    @contextmanager
    def running_round(self, rows: Callable[[], int]) -> Iterator[None]:
        """Enclose the evaluation of one round, or of one chunk of a prefill. A `precise` backend turns TF32 off in it.

        Args:
            rows: Returns the number of rows in the target's pass. It is called only after the block, when that number
                is known, by a backend that times its rounds.
        """
        settings = mx.config.scoped_update(**{TF32: 0}) if self.precise else nullcontext()
        with settings:
            yield

    def expect_slow_round(self) -> None:
        """Say that the present round does slow work of another kind, so that it is not taken for a stall."""

    # These methods get the kernels ready, on a backend that `compiles_kernels`. A call whose kernel is not ready runs
    # the reference implementation, so no round ever waits for a compiler or a race.

    @property
    def is_dry_run(self) -> bool:
        return False

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Enclose passes whose only purpose is to show which kernels they need. They launch none and submit nothing."""
        yield

    def prepare_kernels(self, thoroughly: bool = False) -> None:
        """Compile and check the kernels that the calls so far have needed, and race the few that matter most.

        With `thoroughly`, all of them are raced.
        """

    def tune_once(self) -> bool:
        """Do one step of the work that `prepare_kernels` has left for the frequent calls. Return whether it did any."""
        return False

    # These methods build layers. Each converts its weights to the form in which this backend computes with them.

    def norm(self, weight: mx.array, eps: float, bias: mx.array | None = None) -> Norm:
        """Return the parameters of an RMS norm in this backend's type, to pass to `rms_norm` or to a `Linear`."""
        norm = Norm(weight.astype(self.dtype), eps, None if bias is None else bias.astype(self.dtype))
        mx.eval(norm)
        return norm

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        """Return a layer that multiplies by `matrix` and can also look up its rows: an embedding or an LM head.

        By default `stacked_linear` builds its layers with this method too.
        """
        return ReferenceLinear(matrix, self.dtype)

    def first_outputs(self, table: EmbeddingTable, count: int) -> EmbeddingTable:
        """Return a layer with only the first `count` outputs of one of this backend's tables. It copies no weights."""
        matrix = stored_matrix(table)
        assert matrix is not None
        return self.embedding_table(matrix.take(slice(count)))

    def some_outputs(self, table: EmbeddingTable, ids: mx.array) -> Callable[[mx.array], mx.array]:
        """Return a function that computes a few outputs `ids` of a table, without its bias.

        Unlike the other layers, it can be made during a round: a GPU is not waited for.
        """
        rows = table.rows(ids).astype(self.dtype)
        return lambda x: x @ rows.T

    def linear(self, *matrices: Matrix) -> Linear:
        """Return one layer that multiplies its input by all `matrices`, and concatenates their outputs in order.

        Neighboring matrices of one format, such as the query, key and value projections, are fused into one matmul.
        """
        give_way()  # Packing the matrices is most of the time that a model takes to load.
        same_formats = groupby(matrices, key=lambda matrix: matrix.format)
        layers = [self.stacked_linear(stack(list(same_format))) for _, same_format in same_formats]
        return layers[0] if len(layers) == 1 else JoinedLinear(layers, gate=None)

    def stacked_linear(self, matrix: Matrix) -> Linear:
        """Return the layer for one matrix, in which `linear` may have stacked several."""
        if matrix.input_signs is not None:
            return self.rotated_linear(matrix, gated=False)
        return self.embedding_table(matrix)

    def gated_linear(self, gate: Matrix, up: Matrix, activation: Activation = Activation.SWIGLU) -> Linear:
        """Return a layer that computes `activation(gate(x), up(x))`, the first half of an MLP."""
        if gate.input_signs is not None and gate.format == up.format and activation is Activation.SWIGLU:
            return self.rotated_linear(stack([gate, up]), gated=True)
        return JoinedLinear([self.linear(gate, up)], gate=partial(self.activate, activation=activation))

    def rotated_linear(self, matrix: Matrix, gated: bool, inner: Linear | None = None) -> Linear:
        """Return a layer for a matrix that lies between two Hadamard rotations.

        Args:
            matrix: The weights, with the signs of both rotations and the bias.
            gated: Whether SwiGLU combines the two halves of the outputs.
            inner: Takes the place of the matmul, if it is given.
        """
        if inner is None:
            inner = ReferenceLinear(between_rotations(matrix), self.dtype)
        return RotatedLinear(matrix, self.dtype, gated, inner)

    def experts(self, spec: ExpertsSpec) -> Experts:
        """Return the part of a mixture-of-experts block that follows its router."""
        return ReferenceExperts(spec, self.dtype)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        """Return the Gated DeltaNet (linear attention) that runs between a layer's input and output projections."""
        return ReferenceDeltaNet(spec, self.dtype)

    def attention(self, spec: AttentionSpec) -> Attention:
        """Return the tree attention that runs between a layer's input and output projections."""
        return ReferenceAttention(spec, self.dtype)

    def fused(self, layer: TransformerLayer) -> FusedLayer:
        """Return a function that gives the same bits as `layer`, in fewer launches if this backend can."""
        return layer

    def frontier(
        self, root: int, pool_ids: mx.array, children: int, capacity: int, guessing: Guessing | None = None
    ) -> Frontier:
        """Return the state of the search for one draft tree, with its first step ready: see frontier.py.

        Args:
            root: The token at the root of the tree.
            pool_ids: `[depths, pool]`, the candidate pool: the tokens that a node at each depth may have as children.
            children: How many of its likeliest children each expanded node keeps.
            capacity: The most nodes that will be expanded, the root included.
            guessing: If given, a step may also expand the guessed children of its own nodes.
        """
        return ReferenceFrontier(root, pool_ids, children, capacity, guessing)

    def rescorer(self, table: EmbeddingTable, pool_ids: mx.array, logits: mx.array) -> Rescorer:
        """Return the function that scores one round's candidates, given a query for each node.

        Args:
            table: Has a vector for each token, such as the LM head.
            pool_ids: `[depths, pool]`, the candidate pool.
            logits: `[depths, pool]`, the candidates' logits, which do not depend on the path to a node.
        """
        return ReferenceRescorer(table, pool_ids, logits)

    def training_ops(self) -> TrainingOps:
        """Return the differentiable operations with which a drafter is trained."""
        return TrainingOps()

    def tower_ops(self) -> TowerOps:
        """Return the operations of which a vision tower is made."""
        return TowerOps(self.dtype)

    # These methods compute on arrays. Like MLX's own operations, they are lazy.

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        """Normalize `x` along its last axis. To normalize the input of a `Linear`, pass `norm` to it instead."""
        return rms_norm(x, norm)

    def embed(self, table: EmbeddingTable, ids: mx.array) -> mx.array:
        """Return `table.rows(ids)` in this backend's type. It is for a drafter, and may round in another way."""
        return table.rows(ids).astype(self.dtype)

    def activate(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        """Return `activation(gate, up)`, for two arrays of the same shape."""
        return activate(gate, up, activation)

    def soft_cap(self, logits: mx.array, cap: float) -> mx.array:
        """Return `cap * tanh(logits / cap)`, for float32 logits."""
        return soft_cap(logits, cap)

    def index_scores(self, queries: mx.array, keys: mx.array) -> mx.array:
        """Return the scores `[rows, keys]` by which sparse attention chooses, in float32.

        A score is the sum of the positive products of a row's `queries [rows, heads, dim]` with one of
        `keys [keys, dim]`.
        """
        return index_scores(queries, keys)

    def argmax(self, logits: mx.array) -> mx.array:
        """Return the likeliest token in each row of `logits [rows, vocabulary]`, as int32. The lowest id wins a tie."""
        return argmax(logits)

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        """Sample one token for each row. The same logits and key always give the same token.

        Args:
            logits: `[rows, vocabulary]`.
            sampling: The temperature and the filters.
            keys: `[rows, 2]`, from `sampling.keys`, for the position at which each row's token will stand.

        Returns:
            `[rows]` token ids, as int32.
        """
        return sample(logits, sampling, keys)

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        """Return the Gumbel noise that `sample` uses for `tokens [rows, n]` at the positions of `keys [rows, 2]`.

        A drafter adds this noise to its own scores, to predict which token the target will sample.
        """
        return gumbel(tokens, keys)

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        """Find the `k` likeliest tokens in each row of `logits [rows, vocabulary]`.

        Returns:
            Their ids, likeliest first, and their log-probabilities over the whole row. Each is `[rows, k]`.
        """
        return top_k(logits, k)
