"""What would cost much is refused first, and a shutdown does not wait for a round. `bench/limits.py` has the costs."""

import json
import queue
import signal
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.server import uploads
from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.errors import APIError
from mlx_spec.server.worker import Job
from tests.support.requests import new_request
from tests.support.serving import HOST, Server, worker_for

ROUTES = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/v1/responses": "input",
}


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model", tiny(max_position_embeddings=100_000)) as server:
        yield server


def begin_upload(server, size):
    connection = socket.create_connection((HOST, server.port), timeout=60)
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n{{".encode())
    assert server.ask("/health")[0] == 200  # The server has now seen the head.
    return connection


@pytest.mark.parametrize(("route", "field"), ROUTES.items())
def test_many_objects_and_a_far_too_long_text_are_refused(server, route, field):
    status, content = server.ask(route, {field: [{}] * 750_000})
    assert status == 400 and "25,000 JSON objects" in content["error"]["message"]
    status, content = server.ask(route, {field: [{"role": "user", "content": "one two " * 300_000}]})
    assert status == 400 and ("at least" in str(content) or "too long" in str(content))


def test_only_the_first_bad_item_is_looked_at():
    body = {"messages": [1] * 1000, "tools": [1] * 1000, "logit_bias": {f"x{n}": 1 for n in range(1000)}}
    with pytest.raises(APIError) as caught:
        ChatCompletionBody.parse(json.dumps(body).encode())
    assert caught.value.__cause__.error_count() == 3


def test_the_error_for_a_union_is_that_of_the_member_that_was_meant(server):
    _, content = server.ask("/v1/completions", {"prompt": "a", "stop": ["x"] * 17})
    assert "at most 16" in content["error"]["message"]


@given(text=st.text('{[,"\\x'), count=st.integers(0, 6))
def test_brackets_within_strings_do_not_count(monkeypatch, text, count):
    monkeypatch.setattr(uploads, "MAX_CONTAINERS", 5)
    monkeypatch.setattr(uploads, "SCAN_BYTES", 7)
    body = json.dumps({text: text * 9, "list": [{"a": text}] * count}).encode()
    if 2 + count <= 5:
        assert uploads.check_structure(body) is None
    else:
        with pytest.raises(APIError):
            uploads.check_structure(body)


def test_unfinished_uploads_are_limited_and_keep_no_small_request_out(server):
    held = [begin_upload(server, 8 * 10**6) for _ in range(8)]
    with begin_upload(server, 8 * 10**6) as refused:
        assert refused.recv(12) == b"HTTP/1.1 429"
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
    for connection in held:
        connection.close()
    server.ask("/health")
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "user": "x" * 8 * 10**6})[0] == 200
    assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "user": "x" * 9 * 10**6})[0] == 400


def test_sigterm_gives_an_unfinished_upload_503(tiny):
    with Server("--model", tiny()) as server, begin_upload(server, 1000) as upload:
        server.process.send_signal(signal.SIGTERM)
        assert upload.recv(12) == b"HTTP/1.1 503"
        assert (server.process.wait(timeout=30), server.process.stderr.read()) == (0, "")


def test_stopping_refuses_the_running_and_the_queued_without_waiting_for_the_round(llama):
    in_round = threading.Event()
    may_go_on = threading.Event()

    def stall(tokens, logits):
        in_round.set()
        may_go_on.wait(60)
        return logits

    worker = worker_for(llama[0], PrefixCache(0, 0), max_running=2)
    deliveries = queue.SimpleQueue()
    worker.start()
    for _ in range(2):
        worker.reserve()
        worker.submit(Job(new_request(*llama, "a", options={"logits_processors": [stall]}), deliveries.put))
        assert in_round.wait(60)
    worker.stop()
    statuses = [deliveries.get_nowait().status for _ in range(2)]
    may_go_on.set()
    worker.join()
    assert statuses == [503, 503]


@pytest.mark.parametrize("start", ['"url": "data:image/png;base64,', '"data":"'])
def test_inline_images_do_not_count_as_text(start):
    digits = "Ab+\\/" * 10**6
    uploads.check_text_size(f'{{{start}{digits}"}}'.encode(), context_length=8192)
    with pytest.raises(APIError, match="far beyond the model's context length"):
        uploads.check_text_size(f'{{{start}AAAA", "text": "{digits}"}}'.encode(), context_length=8192)
