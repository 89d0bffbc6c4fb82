"""Splits models over two real ranks, which talk to each other on the loopback address."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mlx_spec import Chat, generate, load
from mlx_spec.cli.terminal import printable
from mlx_spec.generation.chat_template import prompt_tokens, user_turn
from tests.support import mac
from tests.support.models import edit_json, write_model


def free_ports():
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]


@contextmanager
def ranks(folder, *arguments):
    """Start two ranks as mlx.launch does, and yield their processes."""
    (folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports()]))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen(
            [*mac.command(), *map(str, arguments)],
            env={**os.environ, "MLX_RANK": str(rank), "MLX_HOSTFILE": str(folder / "hosts.json")},
            **pipes,
        )
        for rank in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_under_mlx_launch_a_llama_gives_the_text_of_one_process_and_runs_no_code_of_its_folder(tiny, tmp_path):
    folder = write_model(tmp_path, "llama", 4, intermediate_size=256)
    marker = tmp_path / "ran"
    model, tokenizer = load(folder, precise=True)
    prompt = prompt_tokens(tokenizer, user_turn("Hi"))
    expected = generate(model, tokenizer, prompt, max_tokens=24, temperature=0.7, seed=1)
    (folder / "own.py").write_text(
        f"open({str(marker)!r}, 'w')\nfrom transformers import PreTrainedTokenizerFast as Own\n"
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    launch = Path(sys.executable).with_name("mlx.launch"), "-n", 2, "--starting-port", free_ports()[0], "--"
    command = *mac.command(), "generate", "--model", folder, "--precise", "-p", "Hi", "-m", 24, "--json"
    options = "--temp", 0.7, "--seed", 1, "--tree-size", 6, "--drafter", tiny("llama", 6, intermediate_size=256)
    arguments = [str(argument) for argument in (*launch, *command, *options)]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120, input="")
    result = json.loads(done.stdout or done.stderr)
    assert result["text"] == expected and 1.3 < result["tokens_per_pass"] < 6
    assert not marker.exists()


def test_all_ranks_keep_to_max_kv_size(tiny, tmp_path):
    folder = tiny("qwen3", intermediate_size=256)
    model, tokenizer = load(folder, precise=True)
    expected = generate(model, tokenizer, prompt_tokens(tokenizer, user_turn("Hi")), max_tokens=24, max_kv_size=8)
    arguments = "generate", "--model", folder, "--precise", "-p", "Hi", "-m", 24, "--max-kv-size", 8, "--json"
    with ranks(tmp_path, *arguments) as (leader, _):
        assert json.loads(leader.communicate(timeout=120)[0])["text"] == expected


def test_a_chat_with_a_hybrid_model_continues_and_retries_as_in_one_process(tiny, tmp_path):
    folder = tiny("qwen3_5", 4, intermediate_size=256)
    drafter = tiny("qwen3_5", 6, intermediate_size=256)
    chat = Chat(*load(folder, precise=True))
    long = "X" * 300  # its tokens do not fit into the first transfer of a broadcast
    first = chat.send("Hi", max_tokens=12).text
    second = chat.send(long, max_tokens=12).text
    arguments = "chat", "--temp", 0, "--model", folder, "--drafter", drafter, "--precise", "-m", 12, "--tree-size", 4
    with ranks(tmp_path, *arguments) as (leader, follower):
        out, _ = leader.communicate(f"Hi\n{long}\n/retry\n".encode(), timeout=120)
        assert out.decode() == printable(f"{first}\n{second}\n{second}\n")
        assert (follower.communicate(timeout=30), follower.returncode, leader.returncode) == ((b"", b""), 0, 0)


@pytest.mark.parametrize("dying", [0, 1])
@pytest.mark.slow
def test_a_rank_that_dies_gives_an_error_and_no_hang(tiny, tmp_path, dying):
    folder = tiny(intermediate_size=256, max_position_embeddings=10**6)
    with ranks(tmp_path, "generate", "--model", folder, "-p", "a", "-m", -1) as processes:
        processes[0].stdout.read(1)
        processes.pop(dying).kill()
        _, err = processes[0].communicate(timeout=60)
        assert processes[0].returncode == 2 and b"Another rank has stopped" in err


@pytest.mark.slow
def test_a_rank_that_dies_while_the_other_waits_for_it(tiny, tmp_path):
    """No pass is under way, so only the watchdog can notice."""
    with ranks(tmp_path, "chat", "--temp", 0, "--model", tiny(intermediate_size=256)) as (leader, follower):
        assert b"/help" in leader.stderr.readline()
        follower.kill()
        leader.wait(60)  # its own input is still open
        assert leader.returncode == 2 and b"Another rank has stopped" in leader.stderr.read()
