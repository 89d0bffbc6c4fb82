"""Runs the calls that a model makes of Python functions."""

import asyncio
import inspect
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from pydantic_core import to_jsonable_python

from mlx_spec.formats.python_types import Function, bind_arguments, describe_invalid, function_name
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import ToolCall
from mlx_spec.images.decoding import is_image_file
from mlx_spec.images.parts import is_pillow_image, read_part

logger = logging.getLogger(__name__)


def functions_by_name(tools: object) -> dict[str, Function]:
    """Return those of the tools that are functions."""
    if not isinstance(tools, list | tuple):
        return {}
    return {function_name(tool): tool for tool in tools if callable(tool)}


def run_call(call: ToolCall, functions: Mapping[str, Function]) -> Message:
    """Return the message with a call's result. If the call fails, the message says why, so the model can try again."""
    content: str | list[object]
    if call.name not in functions:
        content = f"Error: There is no tool {call.name}. The tools are {', '.join(functions)}."
    else:
        try:
            content = _as_content(_result(functions[call.name], call))
        except Exception as error:  # noqa: BLE001 - a tool may raise anything for the arguments that a model invents
            content = f"Error: {type(error).__name__}: {describe_invalid(error)}"
            logger.warning(f"A call of the tool {call.name} has failed, and the model was told: {content!r}")
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def _result(function: Function, call: ToolCall) -> object:
    bound = bind_arguments(function, call.arguments)
    result = function(*bound.args, **bound.kwargs)
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as executor:  # This thread may have an event loop already.
        return executor.submit(asyncio.run, result).result()


def _as_content(result: object) -> str | list[object]:
    """Return a result as text. If it is an image, or a list that has some, return it as parts."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(map(_is_image, items)):
        return _as_text(result)
    return [_as_part(item) for item in items]


def _is_image(item: object) -> bool:
    return is_pillow_image(item) or (isinstance(item, bytes) and is_image_file(item))


def _as_part(item: object) -> object:
    if _is_image(item):
        return read_part({"type": "image", "image": item}).inline_part()
    return {"type": "text", "text": _as_text(item)}


def _as_text(result: object) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
