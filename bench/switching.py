"""Measures a server that loads and unloads real models. docs/benchmarks.md has the figures.

    python -m bench.switching [switches] [pause]

`switches` has eight clients ask three models at random, under a budget for two. It then lets all models go idle.
`pause` streams a reply from one model while larger ones load. The models must have been pulled.
"""

import random
import re
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from mlx_spec import Chat, load
from tests.support.serving import Server

MODELS = ("smollm2-360m", "smollm2-135m", "smolvlm-500m")
BUDGET = "500MB"
LARGER_MODELS = ("smollm2-1.7b", "smollm3-3b")
CLIENTS = 8
SWITCHES = 200
READINGS = 5
MAX_TOKENS = 8
TOPICS = ("rivers", "bread", "chess", "rain", "violins", "bees", "trains", "glass")
PLAIN_SAMPLING = ("--temp", 0, "--no-learn")
# No server holds less than a process that has only imported its modules.
IMPORTS = "import mlx_spec.cli.main, mlx_spec.cli.loading, mlx_spec.server.app, mlx_spec.server.listening"


def status(pid: int | str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def megabytes_without_models() -> float:
    command = [sys.executable, "-c", f"{IMPORTS}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        megabytes = status(process.pid, "VmRSS") / 1000
        process.communicate(b"\n")
    return megabytes


def question(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Say something about {topic}."}]


def ask(server: Server, model: str, topic: str, **fields: object) -> str:
    body = {"model": model, "messages": question(topic), "max_tokens": MAX_TOKENS, **fields}
    code, reply = server.ask("/v1/chat/completions", body)
    return reply["choices"][0]["message"]["content"] if code == 200 else f"{code} {reply}"


def solo_replies(model: str) -> dict[tuple[str, str], str]:
    loaded = load(model)
    return {(model, topic): Chat(*loaded).send(question(topic), max_tokens=MAX_TOKENS).text for topic in TOPICS}


def switches() -> None:
    expected = {key: text for model in MODELS for key, text in solo_replies(model).items()}
    with Server("--model", MODELS[0], "--weight-bytes", BUDGET, "--log-level", "info", *PLAIN_SAMPLING) as server:
        pid = server.process.pid
        has_ended = threading.Event()

        def client(seed: int) -> list[bool]:
            choose = random.Random(seed).choice
            keys = (choose(list(expected)) for _ in iter(has_ended.is_set, True))
            return [ask(server, *key) == expected[key] for key in keys]

        with ThreadPoolExecutor(CLIENTS) as clients:
            results = clients.map(client, range(CLIENTS))
            loads = (line for line in server.process.stderr if "was loaded" in line)
            megabytes = []
            for number, _ in zip(range(1, SWITCHES + 1), loads, strict=False):
                megabytes.append(status(pid, "VmRSS") / 1000)
                if number % (SWITCHES // READINGS) == 0:
                    print(f"After {number} loads: up to {max(megabytes):.0f} MB, {status(pid, 'Threads')} threads")
                    megabytes = []
            has_ended.set()
            are_same = [is_same for result in results for is_same in result]
        print(f"{sum(are_same)} of {len(are_same)} replies equal their solo runs")
        for model in (*MODELS, *MODELS):
            ask(server, model, TOPICS[0], keep_alive=0)
        while server.ask("/health")[1]["loaded_models"]:
            time.sleep(0.1)
        time.sleep(1)
        print(f"Without models: {status(pid, 'VmRSS') / 1000:.0f} MB, against {megabytes_without_models():.0f} MB")


def pause() -> None:
    with Server("--model", MODELS[0], *PLAIN_SAMPLING) as server, ThreadPoolExecutor(1) as loader:
        for model in LARGER_MODELS:
            options = {"prompt": f"The story of {model}", "max_tokens": 8000, "logit_bias": {"0": -100, "2": -100}}
            with server.client().completions.create(model=MODELS[0], stream=True, **options) as stream:
                next(stream)
                times = [time.perf_counter()]
                # Counting tokens loads the model, and runs no round of it.
                body = {"model": model, "messages": question(TOPICS[0])}
                loading = loader.submit(server.ask, "/v1/messages/count_tokens", body)
                while not loading.done():
                    next(stream)
                    times.append(time.perf_counter())
            assert loading.result()[0] == 200, loading.result()
            longest = max(later - earlier for earlier, later in pairwise(times))
            print(f"{model} loads in {times[-1] - times[0]:.1f} s, with a longest pause of {longest:.2f} s")


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI's client has deprecated /v1/completions.
    for part in sys.argv[1:] or ("switches", "pause"):
        {"switches": switches, "pause": pause}[part]()


if __name__ == "__main__":
    main()
