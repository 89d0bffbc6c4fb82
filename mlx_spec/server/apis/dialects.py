"""The fields that clients send because another server takes them, such as vLLM, llama.cpp, Ollama or mlx-lm.

An unknown field is ignored, because agents add fields with each of their releases. But a field that is known to change
the text is never ignored: it is either translated or refused.
"""

from collections.abc import Container
from typing import Any

from mlx_spec.server.errors import APIError

OTHER_SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
}
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

# These are refused unless they are null, false, zero or empty.
OFF_BY_DEFAULT = (
    # OpenAI's and Anthropic's
    *("audio", "functions", "suffix", "echo", "web_search_options", "mcp_servers"),
    *("previous_response_id", "conversation", "background"),
    # Images outside the messages
    *("images", "image_data"),
    # Constraints
    *("grammar", "json_schema", "format", "structured_outputs", "bad_words", "allowed_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    # Samplers
    *("xtc_probability", "mirostat", "mirostat_mode", "dry_multiplier", "dynatemp_range", "top_a", "use_beam_search"),
    # The ends of the prompt and of the reply
    *("min_tokens", "ignore_eos", "stop_token_ids", "include_stop_str_in_output", "truncate_prompt_tokens"),
    # The model and its template
    *("adapters", "lora", "role_mapping", "chat_template", "documents", "options"),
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
    "add_generation_prompt": (True,),
}
ADVICE = {
    **dict.fromkeys(("images", "image_data"), "Send each image as a part of a message."),
    "functions": "Send tools instead.",
    "function_call": "Send tool_choice instead.",
    "json_schema": "Send response_format instead.",
    "guided_json": "Send response_format instead.",
    "format": "Send response_format instead.",
    "options": "Send its settings as fields of the body.",
    "previous_response_id": "This server stores no responses, so send the whole conversation as input.",
    "conversation": "This server stores no responses, so send the whole conversation as input.",
}


def refuse_unsupported(body: dict[str, Any], supported: Container[str]) -> None:
    refused = [name for name in OFF_BY_DEFAULT if body.get(name) and name not in supported]
    refused += [name for name, values in NEUTRAL_VALUES.items() if body.get(name) not in (None, *values)]
    if body.get("continue_final_message") is True and "add_generation_prompt" in refused:
        refused.remove("add_generation_prompt")  # vLLM's clients ask for a prefill in this way.
    if refused:
        name = refused[0]
        raise APIError(400, f"{name} is not supported. {ADVICE.get(name, 'Leave it out.')}", param=name)


def with_our_spellings(body: dict[str, Any]) -> dict[str, Any]:
    """Return the body with our names for the sampling options, and with our values for "no limit"."""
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
    for name in TOKEN_LIMITS:
        if body.get(name) == -1:
            del body[name]
    return body
