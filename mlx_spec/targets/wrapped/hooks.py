"""Gives single modules of a loaded mlx-lm model a subclass of their own. No class and no global is changed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.targets.wrapped.cache_views import KVView, NodesAsBatch

MATRICES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)
WEIGHTS = ("weight", "bias", "scales", "biases")


@dataclass
class Pass:
    """What the hooks are told about a pass, and what they report. Outside a pass they do as the stock modules do."""

    layout: TreeLayout | None = None  # if the nodes need positions of their own
    last_row_only: bool = False  # of the logits
    inputs: dict[int, mx.array] = field(default_factory=dict)  # of each layer
    outputs: dict[int, mx.array] = field(default_factory=dict)
    final: mx.array | None = None  # the head's input
    replayed: dict[int, mx.array] | None = None  # inputs to give the layers, in place of those they get


@dataclass
class Hooks:
    """Shared by the modules of one model, which runs one pass at a time."""

    backend: Backend
    now: Pass = field(default_factory=Pass)
    used: list["Slot"] = field(default_factory=list)  # in the order of their calls, until they are packed


@dataclass(eq=False)
class Slot:
    """A linear layer or an embedding."""

    shape: tuple[int, int]
    table: EmbeddingTable | None = None
    stays_stock: bool = False
    is_head: bool = False
    rehearsing: bool = True


class _Hooked:
    hooks: Hooks
    _stock_call: Any  # the stock class's `__call__`


class _Rope(_Hooked):
    def __call__(self, x: mx.array, offset: Any = 0, **options: Any) -> mx.array:
        layout = self.hooks.now.layout
        if layout is None or (layout.is_chain and x.shape[0] == 1):
            return self._stock_call(x, offset, **options)
        if x.shape[0] > 1:
            return self._stock_call(x, offset + layout.depths, **options)
        return self._stock_call(x.swapaxes(0, -2), offset + layout.depths, **options).swapaxes(0, -2)


class _Layer(_Hooked):
    index: int

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        now, name = self.hooks.now, None if arguments else next(iter(options))  # the input comes first, or by name
        x = arguments[0] if name is None else options.pop(name)
        now.inputs[self.index] = x = x if now.replayed is None else now.replayed[self.index]
        result = self._stock_call(x, *arguments[1:], **options)
        now.outputs[self.index] = result[0] if isinstance(result, tuple) else result
        return result


class _LatentAttention(_Hooked):
    """Given several rows, it would expand the whole history for each head. Given one, it stays in the latent space."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None, *arguments: Any, **options: Any) -> mx.array:
        layout = self.hooks.now.layout
        if layout is None or x.shape[1] > MAX_NODES or not isinstance(cache, KVView) or arguments or options:
            return self._stock_call(x, mask, cache, *arguments, **options)
        return self._stock_call(x.swapaxes(0, 1), mask[:, None, None], NodesAsBatch(cache)).swapaxes(0, 1)


class _Matrix(_Hooked):
    slot: Slot
    _stock_class: Any

    def __getattr__(self, name: str) -> Any:
        if name in WEIGHTS and self.slot.rehearsing:
            self.slot.stays_stock = True  # the model reads these weights itself
        return nn.Module.__getattr__(self, name)

    def __call__(self, x: mx.array) -> mx.array:
        if mx.issubdtype(x.dtype, mx.floating):
            return self._multiply(x, self._stock_call)
        slot = self.slot
        if slot.rehearsing:
            self.hooks.used.append(slot)
            return mx.zeros((*x.shape, slot.shape[1]), self.hooks.backend.dtype)
        if slot.stays_stock or slot.table is None:
            return self._stock_call(x)
        return slot.table.rows(x.flatten()).reshape(*x.shape, -1)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._multiply(x, lambda x: self._stock_class.as_linear(self, x))

    def _multiply(self, x: mx.array, stock: Any) -> mx.array:
        slot, hooks = self.slot, self.hooks
        if slot.rehearsing:
            hooks.used.append(slot)
            slot.stays_stock |= x.dtype != hooks.backend.dtype
            return mx.zeros((*x.shape[:-1], slot.shape[0]), x.dtype)
        if slot.is_head:
            hooks.now.final = x
            x = x[:, -1:] if hooks.now.last_row_only else x
        if slot.stays_stock or slot.table is None:
            return stock(x)
        return slot.table(x.reshape(-1, x.shape[-1]).astype(hooks.backend.dtype)).reshape(*x.shape[:-1], -1)


@cache
def _subclass(hook: type, stock: Any) -> type:
    return type(stock.__name__, (hook, stock), {"_stock_call": stock.__call__, "_stock_class": stock})


def _attach(module: Any, hook: type, **attributes: Any) -> None:
    vars(module).update(attributes)
    stock: Any = type(module)
    object.__setattr__(module, "__class__", _subclass(hook, stock))


def attach_hooks(model: Any, layers: Sequence[Any], hooks: Hooks) -> list[Any]:
    """Returns the modules that have a `slot`. Until they are packed they give zeros, and read no weight."""
    matrices = []
    for module in {id(module): module for module in model.modules()}.values():
        if type(module) in MATRICES and module.get("global_scale") is None:
            _attach(module, _Matrix, hooks=hooks, slot=Slot(Matrix.of(module).shape))
            matrices.append(module)
        elif re.search("rope$|rotary", type(module).__name__, re.IGNORECASE):
            _attach(module, _Rope, hooks=hooks)
        elif "embed_q" in module and "unembed_out" in module:
            _attach(module, _LatentAttention, hooks=hooks)
    for index, layer in enumerate(layers):
        if not isinstance(layer, _Hooked):
            _attach(layer, _Layer, hooks=hooks, index=index)
    return matrices


def pack(matrices: Iterable[Any], hooks: Hooks, lent: Sequence[Slot]) -> None:
    """Move the weights that only calls have used to our matmul. The slots `lent` to a drafter always get a table."""
    used = set(hooks.used)
    for module in matrices:
        slot = module.slot
        slot.rehearsing, slot.stays_stock = False, slot.stays_stock or slot not in used
        if slot in lent or not slot.stays_stock:
            slot.table = hooks.backend.embedding_table(Matrix.of(module))
        if not slot.stays_stock:
            for name in WEIGHTS:
                module.pop(name, None)
    hooks.used = []
