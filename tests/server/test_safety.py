"""Access checks, limits, shutdown, and the isolation of requests from each other."""

import queue
import re
import signal
import socket

import openai
import pytest
from starlette.datastructures import Headers

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.cli.commands.serve import AccessFlags
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.server.errors import APIError
from mlx_spec.server.guard import Access
from mlx_spec.server.listening import listen
from mlx_spec.server.worker import Job
from tests.support.requests import new_request
from tests.support.serving import Server, worker_for

KEY = "secret"
PAGE = "https://editor.example"
BEARER = {"Authorization": f"Bearer {KEY}"}
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "logit_bias": {511: -100}}  # The bias bans the EOS token.


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=10**7)


@pytest.fixture(scope="module")
def server(folder):
    limits = ["--decode-concurrency", 2, "--max-queue", 1]
    with Server("--model", folder, "--api-key", KEY, "--allowed-origins", PAGE, "--temp", 0, *limits) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        ({}, 401),
        ({"Authorization": "Bearer s\xe9cret"}, 401),
        ({**BEARER, "Host": "localhost:1"}, 200),
        ({**BEARER, "Host": "rebound.example"}, 403),
        ({**BEARER, "Host": "127.0.0.1.rebound.example"}, 403),
        ({**BEARER, "Origin": "https://other.example"}, 403),
        ({**BEARER, "Origin": "null"}, 403),
        ({**BEARER, "Origin": PAGE}, 200),
        ({**BEARER, "Origin": "http://localhost:3000"}, 200),
        ({**BEARER, "Origin": "http://localhost.other.example"}, 403),
        ({"X_Api_Key": KEY}, 200),
        ({"X_Api_Key": "wrong"}, 401),
    ],
    ids=str,
)
def test_key_host_and_origin(server, headers, status):
    actual_status, content = server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}, **headers)
    assert (actual_status, "error" in content) == (status, status != 200)


def test_beyond_the_loopback_address_it_answers_to_addresses_and_its_own_names():
    with socket.socket() as unbound:  # Its address is 0.0.0.0, and it never listens.
        access = Access(unbound, "0.0.0.0", api_key=None, allowed_origins="", allowed_hosts="studio.lan")
    assert not access.is_local
    for name in ("192.0.2.7:8080", "studio.lan", socket.gethostname()):
        access.check(Headers({"host": name}), needs_key=True)
    with pytest.raises(APIError, match="allowed-hosts"):
        access.check(Headers({"host": "rebound.example"}), needs_key=True)


def test_a_port_in_use_and_an_unknown_route(server):
    with pytest.raises(MlxSpecError, match="another --host or --port"):
        listen("127.0.0.1", server.port)
    _, content = server.ask("/v1/embeddings", {}, **BEARER)
    assert content["error"]["message"] == "Not Found: POST /v1/embeddings. GET / lists the routes."


def test_a_body_over_the_limit(server):
    assert server.ask("/v1/completions", b"", Content_Length=32_000_001, **BEARER)[0] == 413
    assert server.ask("/v1/completions", iter([b" " * 32_000_001]), **BEARER)[0] == 413


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gives_429_and_a_client_that_leaves_frees_its_slot(server, folder, stream):
    """None of these clients reads, and the last request is served beside one of them."""
    silent = [server.open({**ENDLESS, "stream": stream}, KEY) for _ in range(3)]
    server.wait_for(3)
    with pytest.raises(openai.RateLimitError):
        server.client(KEY).completions.create(model="default_model", prompt="a")
    for remaining in (2, 1):
        silent.pop().close()
        server.wait_for(remaining)
    completion = server.client(KEY).completions.create(model="default_model", prompt="one", max_tokens=9)
    assert completion.choices[0].text == generate(*load(folder), "one", max_tokens=9)
    silent.pop().close()
    server.wait_for(0)


def test_a_stream_that_has_to_wait_gets_keep_alives(server):
    running = [server.open(ENDLESS, KEY) for _ in range(2)]
    server.wait_for(2)
    messages = [{"role": "user", "content": "a"}]
    create = server.anthropic_client(KEY).messages.with_streaming_response.create
    with create(model="any", messages=messages, max_tokens=1, stream=True) as response:
        names = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event: "))
        assert [next(names), next(names)] == ["message_start", "ping"]
        for connection in running:
            connection.close()
        assert list(names)[-1] == "message_stop"
    server.wait_for(0)


def test_the_log_has_one_line_for_each_request(folder):
    with Server("--model", folder, "--temp", 0, "--log-level", "info") as server:
        for _ in range(2):
            server.ask("/v1/completions", {"prompt": [1] * 9, "max_tokens": 5})
        server.ask("/health")
        server.ask("/v1/completions", {"prompt": "a", "echo": True})
        server.ask("/%1b%0aforged")
        server.process.send_signal(signal.SIGTERM)
        lines = [line.partition(" ")[2].strip() for line in server.process.stderr if "/" in line]
    served = r"POST /v1/completions 200: prompt of 9 tokens \(%d cached\), 5 generated at [\d.]+ tok/s, [\d.]+ per pass"
    assert re.match(served % 0, lines[0])
    assert re.match(served % 8, lines[1])
    assert lines[2] == "POST /v1/completions 400: echo is not supported. Leave it out."
    assert lines[3].startswith(r"GET /\x1b\nforged 404")
    assert len(lines) == 4


def test_it_shuts_down_cleanly_in_mid_reply(folder):
    with Server("--model", folder, "--temp", 0) as server:  # The test ends this server, so it cannot be the shared one.
        chunks = server.client().completions.create(model="default_model", stream=True, **ENDLESS)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert server.process.wait(timeout=30) == 0
        assert server.process.stderr.read() == ""


def make_worker(model, prefix_cache):
    return worker_for(model, prefix_cache, max_running=4)


def serve_on_this_thread(worker, *requests):
    """Run the requests to their ends, and return the list of deliveries of each."""
    all_deliveries = []
    for request in requests:
        deliveries = []
        all_deliveries.append(deliveries)
        worker.reserve()
        worker.submit(Job(request, deliveries.append))
    worker._add_submitted_jobs()
    while worker.reserved_slots:
        worker._run_rounds()
    return all_deliveries


def test_a_request_that_fails_harms_no_other(llama):
    def fail(tokens, logits):
        return logits if tokens.size < 5 else 1 / 0

    failing = new_request(*llama, "a", options={"logits_processors": [fail]})
    other = new_request(*llama, "b", max_tokens=9)
    worker = make_worker(llama[0], PrefixCache(max_entries=4, max_bytes=10**9))
    failed, served = serve_on_this_thread(worker, failing, other)
    assert failed[-1].status == 500
    assert "".join(event.text for events in served for event in events) == generate(*llama, "b", max_tokens=9)


def test_a_request_that_cannot_start_harms_no_other(llama):
    worker = make_worker(llama[0], PrefixCache(max_entries=0, max_bytes=0))
    deliveries = queue.SimpleQueue()
    other = new_request(*llama, "b", max_tokens=30)
    failing = new_request(*llama, "a")
    failing.start = lambda *_, **__: 1 / 0
    for request in (other, failing):
        worker.reserve()
        worker.submit(Job(request, deliveries.put))
    worker.start()
    assert deliveries.get(timeout=30).status == 500
    finish_reason = None
    while finish_reason is None:
        finish_reason = deliveries.get(timeout=30)[-1].finish_reason
    worker.stop()
    assert finish_reason == "length"


def test_the_prefix_cache_stays_within_its_budget_and_evicts_the_least_recently_used(llama):
    max_bytes = 250_000 if llama[0].target.backend.name == "cpu" else 500_000  # The CPU's cache has 16 bits.
    prefix_cache = PrefixCache(max_entries=10, max_bytes=max_bytes)
    worker = make_worker(llama[0], prefix_cache)

    def cached_tokens(token):
        (deliveries,) = serve_on_this_thread(worker, new_request(*llama, [token] * 100, max_tokens=1))
        (events,) = deliveries
        assert 0 < prefix_cache.nbytes <= max_bytes
        return events[0].stats.cached_tokens

    assert [cached_tokens(token) for token in (1, 2, 1, 3, 4, 1, 2)] == [0, 0, 99, 0, 0, 99, 0]


@pytest.mark.parametrize("way", ["variable", "file"])
def test_the_key_can_stay_out_of_the_process_list(tiny, tmp_path, monkeypatch, way):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfhidden\r\n")
    monkeypatch.setenv("MLX_SPEC_API_KEY", "hidden" if way == "variable" else "other")
    with Server("--model", tiny(), *(["--api-key-file", tmp_path / "key"] if way == "file" else [])) as server:
        assert [server.ask("/v1/models", X_Api_Key=key)[0] for key in ("hidden", "other")] == [200, 401]


def test_an_empty_key_in_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("MLX_SPEC_API_KEY", "")
    with pytest.raises(MlxSpecError, match="is empty"):
        AccessFlags().key()
