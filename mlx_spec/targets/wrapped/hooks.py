"""Intercepts calls to some modules of a loaded mlx-lm model, so that the model can verify trees on our matmul.

A module is hooked by changing its `__class__` to a subclass of its own class. No class and no global of mlx-lm or MLX
is changed, so other models in the process are not affected.

Hooks are set up in three steps: `attach_hooks`, a dry run of the model that shows how each matrix is used, and
`pack_matrices`. The arguments of a hook are `Any` where they come from an architecture's own code.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.progress import progress_bar
from mlx_spec.targets.mlx_lm_caches import MlxLmCache
from mlx_spec.targets.wrapped.cache_views import KVView, NodesAsBatch

MATRIX_MODULES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)
WEIGHT_NAMES = ("weight", "bias", "scales", "biases")


@dataclass
class PassContext:
    """What the hooks are told about one pass, and what they record during it.

    With the defaults, which hold between passes, the hooked modules compute what mlx-lm's do.
    """

    # The target sets these before the pass.
    layout: TreeLayout | None = None  # set if the nodes take their positions from their depths
    last_row_only: bool = False  # whether only the last row needs logits
    replayed_inputs: dict[int, mx.array] | None = None  # by layer; they replace the inputs that the layers get

    # The hooks record these. Each array is [1, rows, hidden_size].
    layer_inputs: dict[int, mx.array] = field(default_factory=dict)
    layer_outputs: dict[int, mx.array] = field(default_factory=dict)
    final_hidden: mx.array | None = None  # the head's input


@dataclass(eq=False)
class MatrixState:
    """What is known about one hooked linear layer or embedding."""

    shape: tuple[int, int]  # outputs, inputs
    layer: Linear | None = None  # the weights, packed for our matmul
    table: EmbeddingTable | None = None  # the same layer, if it is an embedding or the head
    uses_builtin: bool = False  # whether the module keeps its weights and runs MLX's built-in code
    is_head: bool = False
    in_dry_run: bool = True


@dataclass
class Hooks:
    """The state that all hooked modules of one model share. The model runs only one pass at a time."""

    backend: Backend
    current_pass: PassContext = field(default_factory=PassContext)
    dry_run_calls: list[MatrixState] = field(default_factory=list)  # in order; emptied by `pack_matrices`


class _Hook:
    """The base of the mixins that `_attach` puts in front of a module's own class."""

    hooks: Hooks
    _builtin_class: type[nn.Module]  # the module's own class
    _builtin_call: Callable[..., Any]  # that class's `__call__`


class _RopeHook(_Hook):
    """Rotates each node by its depth in the tree, and not by its row number."""

    def __call__(self, x: mx.array, offset: int | mx.array = 0, **options: Any) -> mx.array:
        """Rotate `x`, of shape `[1, ..., rows, head_dim]`, or `[nodes, ..., 1, head_dim]` in latent attention."""
        layout = self.hooks.current_pass.layout
        if layout is None or (layout.is_chain and x.shape[0] == 1):
            return self._builtin_call(x, offset, **options)
        # RoPE takes one offset for each batch entry, so the nodes have to lie along the batch axis.
        positions = offset + layout.depths
        if x.shape[0] > 1:
            return self._builtin_call(x, positions, **options)
        return self._builtin_call(x.swapaxes(0, -2), positions, **options).swapaxes(0, -2)


class _LayerHook(_Hook):
    """Records a decoder layer's input, for a replay, and its output, for the drafter."""

    index: int

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        current_pass = self.hooks.current_pass
        # The hidden states are the first argument, which some architectures pass by name.
        x = arguments[0] if arguments else options.pop(next(iter(options)))
        if current_pass.replayed_inputs is not None:
            x = current_pass.replayed_inputs[self.index]
        current_pass.layer_inputs[self.index] = x
        result = self._builtin_call(x, *arguments[1:], **options)
        current_pass.layer_outputs[self.index] = result[0] if isinstance(result, tuple) else result
        return result


class _LatentAttentionHook(_Hook):
    """Gives multi-head latent attention each node as a batch entry with a single row.

    For a single row, mlx-lm's code stays in the latent space. For several, it expands the whole history for each head.
    """

    def __call__(
        self, x: mx.array, mask: Any = None, cache: MlxLmCache = None, *arguments: Any, **options: Any
    ) -> mx.array:
        layout = self.hooks.current_pass.layout
        if layout is None or x.shape[1] > MAX_NODES or not isinstance(cache, KVView) or arguments or options:
            return self._builtin_call(x, mask, cache, *arguments, **options)
        return self._builtin_call(x.swapaxes(0, 1), mask[:, None, None], NodesAsBatch(cache)).swapaxes(0, 1)


class _MatrixHook(_Hook):
    """Runs a linear layer or an embedding on our matmul. In the dry run it records its use and returns zeros."""

    matrix_state: MatrixState

    def __getattr__(self, name: str) -> Any:
        if name in WEIGHT_NAMES and self.matrix_state.in_dry_run:
            self.matrix_state.uses_builtin = True  # the model reads these weights itself, so they have to stay
        return nn.Module.__getattr__(self, name)

    def __call__(self, x: mx.array) -> mx.array:
        """Multiply `x` if it holds activations, or look up its rows if it holds token ids."""
        if mx.issubdtype(x.dtype, mx.floating):
            return self._multiply(x, self._builtin_call)
        state = self.matrix_state
        if state.in_dry_run:
            self.hooks.dry_run_calls.append(state)
            return mx.zeros((*x.shape, state.shape[1]), self.hooks.backend.dtype)
        if state.uses_builtin or state.table is None:
            return self._builtin_call(x)
        return state.table.rows(x.flatten()).reshape(*x.shape, -1)

    def as_linear(self, x: mx.array) -> mx.array:
        """Use an embedding as the head, as models with tied weights do."""
        return self._multiply(x, lambda x: self._builtin_class.as_linear(self, x))

    def _multiply(self, x: mx.array, builtin: Callable[[mx.array], mx.array]) -> mx.array:
        state = self.matrix_state
        hooks = self.hooks
        if state.in_dry_run:
            hooks.dry_run_calls.append(state)
            if x.dtype != hooks.backend.dtype:
                state.uses_builtin = True  # our matmul would change the precision that the model chose here
            return mx.zeros((*x.shape[:-1], state.shape[0]), x.dtype)
        if state.is_head:
            hooks.current_pass.final_hidden = x
            if hooks.current_pass.last_row_only:
                x = x[:, -1:]
        if state.uses_builtin or state.layer is None:
            return builtin(x)
        rows = x.reshape(-1, x.shape[-1]).astype(hooks.backend.dtype)
        # The model's own code may go on to scale or cap the logits, which it then does in float32 too.
        y = state.table.logits(rows) if state.is_head and state.table is not None else state.layer(rows)
        return y.reshape(*x.shape[:-1], -1)


@cache
def _hooked_class(hook: type, builtin_class: type) -> type:
    """Return a subclass of `builtin_class`, under the same name, in which the methods of `hook` come first."""
    attributes = {"_builtin_call": builtin_class.__call__, "_builtin_class": builtin_class}
    return type(builtin_class.__name__, (hook, builtin_class), attributes)


def _attach(module: nn.Module, hook: type, **attributes: object) -> None:
    """Hook one module. Both steps bypass `nn.Module.__setattr__`, which manages the module's parameters."""
    vars(module).update(attributes)
    builtin_class: type = type(module)
    object.__setattr__(module, "__class__", _hooked_class(hook, builtin_class))


def attach_hooks(model: nn.Module, layers: Sequence[nn.Module], hooks: Hooks) -> list[nn.Module]:
    """Hook the model's matrices, RoPE modules, latent attention modules and decoder `layers`.

    Returns:
        The linear and embedding modules, each of which now has a `matrix_state`. Until `pack_matrices` is called they
        return zeros and read no weight.
    """
    matrix_modules = []
    modules_by_id = {id(module): module for module in model.modules()}  # a shared module is hooked only once
    for module in modules_by_id.values():
        if type(module) in MATRIX_MODULES and module.get("global_scale") is None:
            _attach(module, _MatrixHook, hooks=hooks, matrix_state=MatrixState(Matrix.from_module(module).shape))
            matrix_modules.append(module)
        elif re.search("rope$|rotary", type(module).__name__, re.IGNORECASE):
            _attach(module, _RopeHook, hooks=hooks)
        elif "embed_q" in module and "unembed_out" in module:
            _attach(module, _LatentAttentionHook, hooks=hooks)
    for index, layer in enumerate(layers):
        if not isinstance(layer, _Hook):
            _attach(layer, _LayerHook, hooks=hooks, index=index)
    return matrix_modules


def pack_matrices(
    matrix_modules: Iterable[nn.Module], hooks: Hooks, shared_with_drafter: Sequence[MatrixState]
) -> None:
    """End the dry run, and move to our matmul each matrix that the model used only by calling its module.

    A module's own weights are released as soon as they are packed. The matrices `shared_with_drafter` are packed even
    if the model keeps using their original weights.
    """
    called = set(hooks.dry_run_calls)
    with progress_bar() as bar:
        for module in bar.track(matrix_modules, description="Reading the weights"):
            state = module.matrix_state
            state.in_dry_run = False
            if state not in called:
                state.uses_builtin = True
            _pack(module, hooks.backend, is_shared=state in shared_with_drafter)
    hooks.dry_run_calls = []


def _pack(module: nn.Module, backend: Backend, is_shared: bool) -> None:
    state = module.matrix_state
    is_embedding = isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
    if is_shared or (is_embedding and not state.uses_builtin):
        state.table = backend.embedding_table(Matrix.from_module(module))
        state.layer = state.table
    elif not state.uses_builtin:
        state.layer = backend.linear(Matrix.from_module(module))
    if not state.uses_builtin:
        for name in WEIGHT_NAMES:
            module.pop(name, None)
