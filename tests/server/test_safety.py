import queue
import signal
import socket

import openai
import pytest
from starlette.datastructures import Headers

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.generation.prefix_cache import PrefixCache
from mlx_spec.generation.request import Request
from mlx_spec.server.errors import APIError
from mlx_spec.server.guard import Access
from mlx_spec.server.listening import listen
from mlx_spec.server.worker import Job, Worker
from tests.support.serving import Server

KEY, PAGE = "secret", "https://editor.example"
BEARER = {"Authorization": f"Bearer {KEY}"}
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "logit_bias": {511: -100}}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=10**7)


@pytest.fixture(scope="module")
def server(folder):
    limits = "--decode-concurrency", 2, "--max-queue", 1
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
    ],
    ids=str,
)
def test_key_host_and_origin(server, headers, status):
    got, content = server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}, **headers)
    assert (got, "error" in content) == (status, status != 200)


def test_beyond_the_loopback_address_it_answers_to_addresses_and_its_own_names():
    with socket.socket() as unbound:  # its address is 0.0.0.0, and it never listens
        access = Access.of(unbound, "0.0.0.0", None, "", "studio.lan")
    assert not access.is_local
    for name in ("192.0.2.7:8080", "studio.lan", socket.gethostname()):
        access.check(Headers({"host": name}), needs_key=True)
    with pytest.raises(APIError, match="allowed-hosts"):
        access.check(Headers({"host": "rebound.example"}), needs_key=True)


def test_a_port_in_use_and_an_unknown_route(server):
    with pytest.raises(MlxSpecError, match="another --host or --port"):
        listen("127.0.0.1", server.port)
    assert server.ask("/v1/embeddings", {}, **BEARER)[1]["error"]["message"] == "Not Found: POST /v1/embeddings"


def test_a_body_over_the_limit(server):
    assert server.ask("/v1/completions", b"", Content_Length=32_000_001, **BEARER)[0] == 413
    assert server.ask("/v1/completions", iter([b" " * 32_000_001]), **BEARER)[0] == 413


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gives_429_and_a_client_that_leaves_frees_its_place(server, folder, stream):
    """None of these clients reads, and the last request is served beside one of them."""
    silent = [server.open({**ENDLESS, "stream": stream}, KEY) for _ in range(3)]
    server.wait_for(3)
    with pytest.raises(openai.RateLimitError):
        server.client(KEY).completions.create(model="default_model", prompt="a")
    for left in (2, 1):
        silent.pop().close()
        server.wait_for(left)
    answer = server.client(KEY).completions.create(model="default_model", prompt="one", max_tokens=9)
    assert answer.choices[0].text == generate(*load(folder), "one", max_tokens=9)
    silent.pop().close()
    server.wait_for(0)


def test_it_shuts_down_cleanly_in_mid_reply(server):
    """The last test of this server."""
    chunks = server.client(KEY).completions.create(model="default_model", stream=True, **ENDLESS)
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
    assert (server.process.wait(30), server.process.stderr.read()) == (0, "")


def serve_in_turn(worker, *replies):
    """What each reply's client gets."""
    outcomes = [[] for _ in replies]
    for reply, outcome in zip(replies, outcomes, strict=True):
        worker.reserve()
        worker.submit(Job(reply, outcome.append))
    worker._take_arrivals()
    while worker.load:
        worker._round()
    return outcomes


def test_a_request_that_fails_harms_no_other(llama):
    def fail(tokens, logits):
        return logits if tokens.size < 5 else 1 / 0

    failing, other = Request(*llama, "a", options={"logits_processors": [fail]}), Request(*llama, "b", 9)
    failed, served = serve_in_turn(Worker(llama[0], PrefixCache(4, 10**9), 4, 4, 0), failing, other)
    assert failed[-1].status == 500
    assert "".join(event.text for events in served for event in events) == generate(*llama, "b", max_tokens=9)


def test_nor_does_one_that_cannot_start(llama):
    worker, outcomes = Worker(llama[0], PrefixCache(0, 0), 4, 4, 0), queue.SimpleQueue()
    other, failing = Request(*llama, "b", 30), Request(*llama, "a")
    failing.start = lambda *_, **__: 1 / 0
    for reply in (other, failing):
        worker.reserve()
        worker.submit(Job(reply, outcomes.put))
    worker.start()
    assert outcomes.get(timeout=30).status == 500
    while not (last := outcomes.get(timeout=30)[-1]).finish_reason:
        pass
    worker.stop()
    assert last.finish_reason == "length"


def test_kept_prefixes_stay_within_their_budget_and_the_oldest_goes_first(llama):
    prefixes = PrefixCache(10, 500_000)
    worker = Worker(llama[0], prefixes, 4, 4, 0)

    def cached(token):
        ((events,),) = serve_in_turn(worker, Request(*llama, [token] * 100, 1))
        assert 0 < prefixes.nbytes <= 500_000
        return events[0].cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 4, 1, 2)] == [0, 0, 99, 0, 0, 99, 0]
