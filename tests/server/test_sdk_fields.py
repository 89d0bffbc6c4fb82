"""Walks the request types of the installed SDKs. Each field must act, be refused by name, or be listed here.

The walk makes a body for each field and each of its sample values, and compares what the server makes of them.
"""

import json
import re
from collections.abc import Mapping
from functools import cache, partial
from types import UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from mlx_spec.errors import ArgumentError
from mlx_spec.formats.messages import normalize_messages
from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.apis.messages import MessagesBody
from mlx_spec.server.apis.responses import ResponsesBody
from mlx_spec.server.errors import APIError

ROUTES = {
    "chat": (ChatCompletionBody, chat_params.CompletionCreateParamsStreaming),
    "completions": (TextCompletionBody, completion_create_params.CompletionCreateParamsStreaming),
    "responses": (ResponsesBody, response_create_params.ResponseCreateParamsStreaming),
    "messages": (MessagesBody, message_create_params.MessageCreateParamsStreaming),
    "count_tokens": (MessagesBody, message_count_tokens_params.MessageCountTokensParams),
    "beta messages": (MessagesBody, beta_create_params.MessageCreateParamsStreaming),
    "beta count_tokens": (MessagesBody, beta_count_params.MessageCountTokensParams),
}
# Each pattern matches the end of a path, such as `messages[user].content[text].cache_control`.
WITHOUT_EFFECT = {
    "It labels, bills, stores or schedules the request.": r"""
        metadata user safety_identifier service_tier speed inference_geo user_profile_id workspace_id billing_policy
        store storage_routing access_programs diagnostics betas server_timeout_minutes background_options
    """,
    "The prefix cache needs no hints.": r"cache_control prompt_cache_(key|retention|breakpoint)",
    "Only `prewarm` of these hints matters.": r"prompt_cache_options\.(mode|ttl|comparison_response_id)",
    "It repeats a note that came with an earlier reply.": r"""
        annotations content\[output_text]\.logprobs citations\[\w+_location] caller toolset_name phase encrypted_content
        input\[\w+]\.(id|async) input\[(user|reasoning|\w+_call|\w+_output)]\.status
        input\[function_call_output]\.(name|namespace) content\[redacted_thinking]\.data
    """,
    "It asks for what we do in any case.": r"""
        (response_)?format\[text] tool_choice\[auto] function_call (json_schema|format\[json_schema])\.(name|strict)
        resumption\[disabled] thread\[create] media_type eager_input_streaming include_obfuscation
        reasoning\.(generate_)?summary format\[grammar]\.syntax
    """,
    "It only matters with a tool or a service that we lack.": r"""
        allowed_callers output_schema max_tool_calls fallbacks fallback_credit_token block_binding tool\[mcp_\w+]
        tools\[(function|custom)]\.(async|defer_loading)
    """,
    "Agents offer this tool unasked, so it is left out.": r"""
        (tools|definition)\[(web_search|web_fetch|tool_search|image_generation|clock|wait|advisor)\w*]
    """,
    "It is refused as a part of something else.": r"""
        source\[(url|file)] content\[document]\.source\[base64] \w+\[input_image]\.file_id container\.skills
    """,
    "It acts outside the request or beside other fields, so it has a test of its own.": r"""
        model stream include_usage display signature refusal clear_at reasoning\.context edits\[clear_thinking_\w+]
        tool_choice\[allowed_tools] content\[tool_(addition|removal)] input\[reasoning]\.(content|summary)
    """,
}
SAMPLES = {str: ["a", "b"], int: [1, 2], float: [0.5, 1.0], bool: [True, False]}
OBJECTS = [{"1": 1}, {"1": 2}]
NEEDED = ("schema", "input", "content", "type", "role")  # Some types leave these optional, although no client does.
NOTE = "An attachment of the type"

hints_of = cache(lambda typed_dict: get_type_hints(typed_dict, include_extras=True))


def members(hint, in_list=False):
    """Yield each TypedDict or sample value that `hint` allows, and whether it stands in a list."""
    origin = get_origin(hint)
    if origin in (Required, NotRequired, Annotated):
        yield from members(get_args(hint)[0], in_list)
    elif origin is Literal:
        yield from ((value, in_list) for value in get_args(hint))
    elif is_typeddict(hint):
        yield hint, in_list
    elif origin in (dict, Mapping) or hint is object:
        yield from ((value, in_list) for value in OBJECTS)
    elif origin is not None:
        for argument in get_args(hint):
            yield from members(argument, in_list or origin not in (Union, UnionType))
    else:
        yield from ((value, in_list) for value in SAMPLES.get(hint, ()))


def is_no_plain_text(found):
    """A document's other sources are refused, which would hide its further fields."""
    return "PlainText" not in str(found)


def value_of(member, in_list):
    """Return the member itself, or for a TypedDict an object with just the fields that it needs."""
    if is_typeddict(member):
        needed = {key: hint for key, hint in hints_of(member).items() if "Required" in str(hint)[:30] or key in NEEDED}
        member = {key: value_of(*min(members(hint), key=is_no_plain_text)) for key, hint in needed.items()}
    return [member] if in_list else member


def outcome(body_class, body):
    """Return the reason for refusing a body, or else all that the model is asked for."""
    try:
        inference = body_class.parse(json.dumps(body).encode()).inference()
        return inference, normalize_messages(inference.messages)
    except (APIError, ArgumentError) as error:
        return str(error)


def ignored_paths(body_class, typed_dict, within=lambda value: value, path=""):
    """Yield the path of each field or kind of object that neither acts nor is refused. `within` makes a whole body."""
    least = value_of(typed_dict, in_list=False)
    for key, hint in hints_of(typed_dict).items():
        own_path = f"{path}.{key}"
        found = list(members(hint))
        if is_listed(own_path) or (key in ("type", "role") and len(found) == 1):
            continue

        def with_value(value, in_list=False, key=key):
            others = {name: each for name, each in least.items() if name != key}
            return within(others if value is None else {**others, key: [value] if in_list else value})

        def names(result, *words, key=key):
            return isinstance(result, str) and any(word in result for word in (key, *words))

        plain = [outcome(body_class, with_value(*each)) for each in found if not is_typeddict(each[0])]
        without = outcome(body_class, with_value(None))
        if plain and not any(map(names, plain)) and all(result == without for result in plain):
            yield own_path
        for member, in_list in found:
            if not is_typeddict(member):
                continue
            value = value_of(member, in_list=False)
            tags = [value[name] for name in ("role", "type") if isinstance(value.get(name), str)][:1]
            member_path = own_path + "".join(f"[{tag}]" for tag in tags)
            result = outcome(body_class, with_value(value, in_list))
            if is_listed(member_path) or names(result, *tags) or NOTE in str(result):
                continue
            if tags and result == without:
                yield member_path
            else:
                yield from ignored_paths(body_class, member, partial(with_value, in_list=in_list), member_path)


PATTERNS = "|".join(pattern for patterns in WITHOUT_EFFECT.values() for pattern in patterns.split())


def is_listed(path):
    return re.search(rf"\.({PATTERNS})$", path) is not None


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_of_the_sdk_acts_or_is_refused_by_name(route):
    ignored = sorted(set(ignored_paths(*ROUTES[route])))
    assert not ignored, (
        f"The server ignores these fields of the SDK: {' '.join(ignored)}. Make each act, refuse it in dialects.py, "
        "or add it to WITHOUT_EFFECT with the reason why it cannot change the reply."
    )
