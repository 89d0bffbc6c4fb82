"""Gives each `prompt_cache` to one stream at a time.

A stream writes its text into the caller's cache only when it ends or is closed. One that the caller has left by `break`
stays open for as long as it has a name. So a new use of the cache first closes it.
"""

from collections.abc import Generator
from weakref import WeakValueDictionary

from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.generation.response import GenerationResponse

Responses = Generator[GenerationResponse, None, None]

# The key is the `id` of a cache's first layer, which the stream keeps alive while it is open.
_streams: WeakValueDictionary[int, Responses] = WeakValueDictionary()


def close_stream_on(prompt_cache: object) -> None:
    """Close the stream that has this cache, if there is one. The cache then holds what that stream has yielded."""
    if not isinstance(prompt_cache, list) or not prompt_cache:
        return
    stream = _streams.get(id(prompt_cache[0]))
    try:
        if stream is not None:
            stream.close()
    except ValueError as error:
        raise ArgumentError("Another thread is generating with this prompt_cache. Give each its own.") from error


def owning(prompt_cache: object, responses: Responses) -> Responses:
    """Return `responses` as the stream that has this cache."""
    if not isinstance(prompt_cache, list) or not prompt_cache:
        return responses
    _streams[id(prompt_cache[0])] = responses
    return _failing_if_closed(responses)


def _failing_if_closed(responses: Responses) -> Responses:
    has_ended = False
    try:
        for response in responses:
            has_ended = response.finish_reason is not None
            yield response
    finally:
        responses.close()
    if not has_ended:
        raise MlxSpecError("A later call has taken over this stream's prompt_cache. Finish one reply before the next.")
