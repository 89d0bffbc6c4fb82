"""Runs `mlx-spec serve` as a process of its own, on a free port of the loopback address."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import anthropic
import openai

from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.memory import MemoryBudget
from mlx_spec.server.worker import Worker
from tests.support import mac

AMPLE_MEMORY = MemoryBudget(2**40)
HOST = "127.0.0.1"
SCRIPTED_LAUNCHER = Path(__file__).with_name("scripted_launcher.py")


class Server:
    """A server that is started with these command-line arguments. Leaving its `with` block kills it."""

    def __init__(self, *arguments, launcher=None):
        command = [*(launcher or mac.command()), "serve", "--port", "0", "--log-level", "error", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.port = self._read_port()

    def _read_port(self):
        """Wait until the server prints its address, and return the port."""
        printed = ""
        while True:
            line = self.process.stderr.readline()
            assert line, printed
            printed += line
            match = re.search(r"at http://[\d.]+:(\d+)/v1", printed)
            if match:
                return int(match[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def client(self, key="unused"):
        """Return OpenAI's client for this server. It never retries, and uses no proxy."""
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"http://{HOST}:{self.port}/v1", api_key=key, max_retries=0, http_client=direct)

    def anthropic_client(self, key="unused"):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        url = f"http://{HOST}:{self.port}"
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def ask(self, path, body=None, **headers):
        """POST `body`, or GET if there is none, and return the response's status and JSON.

        A dict is sent as JSON, and any other body as it is. An underscore in a header's name stands for a hyphen.
        """
        status, text = self.ask_for_text(path, body, **headers)
        return status, json.loads(text)

    def ask_for_text(self, path, body=None, **headers):
        method = "GET" if body is None else "POST"
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection(HOST, self.port, timeout=120)
        connection.request(method, path, data, headers)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def open(self, body, key=""):
        """Send `body` to `/v1/completions`, and return the open socket without reading from it."""
        data = json.dumps(body).encode()
        head = (
            "POST /v1/completions HTTP/1.1\r\n"
            "Host: localhost\r\n"
            f"Authorization: Bearer {key}\r\n"
            f"Content-Length: {len(data)}\r\n\r\n"
        )
        connection = socket.create_connection((HOST, self.port))
        connection.sendall(head.encode() + data)
        return connection

    def wait_for(self, requests):
        """Wait until exactly this many requests hold a slot, and return the JSON of `/health`."""
        deadline = time.monotonic() + 60
        while True:
            _, health = self.ask("/health")
            if health["requests"] == requests:
                return health
            assert time.monotonic() < deadline, health
            time.sleep(0.01)


class ScriptedServer(Server):
    """A server whose model follows a script: see `scripted_launcher`. The file `script` is made here."""

    def __init__(self, script, *arguments):
        self._script = script
        self.say({"": ""})
        super().__init__(*arguments, launcher=[sys.executable, SCRIPTED_LAUNCHER, script])

    def say(self, replies):
        """Have the model give, from now on, the reply whose cue comes last in its prompt."""
        self._script.write_text(json.dumps(replies))


def request_for(service, body):
    """Return the engine's request for the body of a completion or of a chat completion."""
    body_class = ChatCompletionBody if "messages" in body else TextCompletionBody
    (request,) = service.requests(body_class.parse(json.dumps(body).encode()).inference())
    return request


def worker_for(model, prefix_cache, max_running, max_waiting=0, memory=AMPLE_MEMORY):
    worker = Worker(memory, max_running, max_running, max_waiting)
    worker.add_model(model, prefix_cache)
    return worker
