"""Reads MLX's lazy graph, through the module in graph.cpp."""

import importlib.util
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import mlx.core as mx


class Node(NamedTuple):
    """One primitive of the graph."""

    name: str
    inputs: list[mx.array]
    outputs: list[mx.array]


class Layout(NamedTuple):
    """How an evaluated array lies in memory."""

    strides: tuple[int, ...]
    is_row_contiguous: bool
    has_no_gaps: bool  # in any order of the axes
    buffer_address: int


class Launch(NamedTuple):
    """What MLX keeps of a call to a custom kernel."""

    name: str
    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    copies_inputs: bool  # those that are not row-contiguous
    fills_outputs: bool


@cache
def extension() -> ModuleType:
    """Compile graph.cpp against the installed MLX, and import it."""
    mlx = Path(mx.__file__).parent
    includes = [f"-I{mlx / 'include'}", f"-I{sysconfig.get_path('include')}"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "_graph.so"
        files = [Path(__file__).with_suffix(".cpp"), mlx / "lib/libmlx.so", "-o", library]
        subprocess.run(["g++", "-std=c++20", "-O1", "-shared", "-fPIC", *includes, *files], check=True)
        spec = importlib.util.spec_from_file_location("_graph", library)
        assert spec is not None
        return importlib.util.module_from_spec(spec)


def identity(array: mx.array) -> int:
    return extension().identity(array)


def is_lazy(array: mx.array) -> bool:
    return extension().is_lazy(array)


def layout(array: mx.array) -> Layout:
    return Layout(*extension().layout(array))


def launch_of(node: Node) -> Launch:
    return Launch(*extension().custom_kernel(node.outputs[0]))


def set_outputs(node: Node, values: list[mx.array]) -> None:
    """Mark the outputs of `node` as evaluated, with these values."""
    mx.eval(values)
    extension().set_outputs(node.outputs, values)


def lazy_nodes(arrays: Iterable[mx.array], skip: Callable[[mx.array], bool] = lambda _: False) -> list[Node]:
    """Return the primitives that `arrays` still wait for, each after its inputs. The search ends where `skip` holds."""
    nodes = []
    seen: set[int] = set()
    stack: list[mx.array | Node] = list(arrays)
    while stack:
        item = stack.pop()
        if isinstance(item, Node):
            nodes.append(item)
        elif is_lazy(item) and identity(item) not in seen and not skip(item):
            node = Node(*extension().producer(item))
            seen.update(map(identity, node.outputs))
            stack.append(node)
            stack.extend(node.inputs)
    return nodes
