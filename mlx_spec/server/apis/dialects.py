"""The fields that we refuse, and the names that other servers, such as vLLM, llama.cpp or Ollama, have for ours.

An unknown field is ignored, because agents add fields with each of their releases. But a field that is known to change
the text is never ignored: it is either translated or refused. A dot leads into an object, or into each one of a list.
"""

from collections.abc import Container, Iterator
from typing import Any

from mlx_spec.server.errors import APIError

OTHER_SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_cmpl": "n",
    "thinking_budget": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoning_budget": "thinking_token_budget",
    "reasoning_budget_tokens": "thinking_token_budget",
}
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
SYNONYMS = (TOKEN_LIMITS, ("stop", "stop_sequences"))  # Each route has its own name for these.

# These are refused unless they are null, false, zero or empty, or the route has them.
OFF_BY_DEFAULT = (
    # OpenAI's and Anthropic's
    *("audio", "functions", "suffix", "echo", "mcp_servers"),
    *("previous_response_id", "conversation", "background", "moderation", "container", "compaction"),
    *("messages.audio", "messages.function_call", "output_config.task_budget"),
    *("messages.content.citations.enabled", "messages.content.content.citations.enabled"),
    # Those of only some routes
    *("tools", "stop", "stop_sequences", "logit_bias", "logprobs", "top_logprobs", "system", "context_management"),
    # Further output
    *("n_probs", "logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"),
    # OpenRouter's services
    *("plugins", "transforms"),
    # Images outside the messages
    *("images", "image_data", "mm_processor_kwargs"),
    # Constraints
    *("grammar", "json_schema", "format", "structured_outputs", "bad_words", "allowed_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    # Samplers
    *("xtc_probability", "mirostat", "mirostat_mode", "dry_multiplier", "dynatemp_range", "top_a", "use_beam_search"),
    *("samplers", "watermarking"),
    # The ends of the prompt and of the reply
    *("min_tokens", "ignore_eos", "stop_token_ids", "include_stop_str_in_output", "truncate_prompt_tokens"),
    *("n_indent", "repetition_detection", "reasoning_budget_message"),
    # The model and its template
    *("adapters", "lora", "role_mapping", "chat_template", "documents", "options", "template", "raw", "prompt_embeds"),
)
# These are refused unless they are null, or have one of the values that change nothing.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "modalities": (["text"], []),
    "function_call": ("none", "auto"),
    "typical_p": (1,),
    "tfs_z": (1,),
    "length_penalty": (1,),
    "top_n_sigma": (-1, 0),
    "n": (1,),
    "web_search_options": (),
    "t_max_predict_ms": (-1, 0),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "reasoning_format": ("auto", "deepseek"),
    "reasoning.experimental.persistent": (),
    "reasoning.mode": ("standard",),
    "resumption.type": ("disabled",),
    "image.context_compression": ("auto", "disabled"),
    **{
        f"messages.content.{within}transformations.oversized_image": ("downsize",)
        for within in ("", "content.", "source.content.", "content.source.content.")
    },
}
# Only the vendors' models know these tools, or only their servers run them. A web search is merely left out, because
# Codex and Claude Code offer one unasked.
VENDORS_TOOLS = (
    *("apply_patch", "shell", "local_shell", "bash", "text_editor", "memory", "computer", "browser", "video_read"),
    *("file_search", "code_interpreter", "code_execution", "programmatic_tool_calling", "mcp"),
)
# These are refused if their value starts with one of these strings.
REFUSED_VALUES = {
    **dict.fromkeys(("tools.type", "input.tools.type", "messages.content.tool.definition.type"), VENDORS_TOOLS),
    "include": ("message.output_text.logprobs",),
}
ADVICE = {
    **dict.fromkeys(("images", "image_data"), "Send each image as a part of a message."),
    **dict.fromkeys(("logprobs", "top_logprobs", "include"), "Use /v1/chat/completions for log-probabilities."),
    "tools.type": "Give the tool as a function, with a schema of its own.",
    "documents": "Send them in chat_template_kwargs.",
    "functions": "Send tools instead.",
    "function_call": "Send tool_choice instead.",
    "json_schema": "Send response_format instead.",
    "guided_json": "Send response_format instead.",
    "format": "Send response_format instead.",
    "options": "Send its settings as fields of the body.",
    "previous_response_id": "This server stores no responses, so send the whole conversation as input.",
    "conversation": "This server stores no responses, so send the whole conversation as input.",
}


def unsupported(path: str, value: str = "") -> APIError:
    subject = f"{path} {value[:40]!r}" if value else path
    return APIError(400, f"{subject} is not supported. {ADVICE.get(path, 'Leave it out.')}", param=path.split(".")[0])


def refuse_unsupported(body: dict[str, Any], own_fields: Container[str]) -> None:
    for path in OFF_BY_DEFAULT:
        if path not in own_fields and any(_values_at(body, path)):
            raise unsupported(path)
    for path, neutral in NEUTRAL_VALUES.items():
        if path not in own_fields and any(value not in neutral for value in _values_at(body, path)):
            raise unsupported(path)
    for path, starts in REFUSED_VALUES.items():
        for found in _values_at(body, path):
            for value in found if isinstance(found, list) else [found]:
                if isinstance(value, str) and value.startswith(starts):
                    raise unsupported(path, value)


def _values_at(content: object, path: str) -> Iterator[object]:
    """Yield the values at `path` that are not null."""
    name, _, rest = path.partition(".")
    for item in content if isinstance(content, list) else [content]:
        if isinstance(item, dict) and item.get(name) is not None:
            yield from _values_at(item[name], rest) if rest else [item[name]]


def with_our_spellings(body: dict[str, Any], own_fields: Container[str]) -> dict[str, Any]:
    """Return the body with the route's own names for its fields, and with our values for "no limit"."""
    body = dict(body)
    for other_name, name in OTHER_SPELLINGS.items():
        if body.get(name) is None and other_name in body:
            body[name] = body[other_name]
    if body.get("repeat_last_n") == 0:  # In llama.cpp and Ollama, 0 switches the penalty off, and -1 means all tokens.
        body["repetition_penalty"] = 1
    if body.get("repeat_last_n") == body.get("repetition_context_size") == -1:
        body["repetition_context_size"] = 0
    if body.get("top_k") == -1:
        body["top_k"] = 0
    if isinstance(body.get("thinking"), bool):
        body["thinking"] = {"type": "enabled" if body["thinking"] else "disabled"}
    for name in TOKEN_LIMITS:
        if body.get(name) == -1:
            del body[name]
    for names in SYNONYMS:
        own = next((name for name in names if name in own_fields), None)
        for name in names:
            if own is not None and name not in own_fields and body.get(own) is None:
                body[own] = body.pop(name, None)
    return body
