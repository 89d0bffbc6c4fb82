"""Runs the scripts in `bench/` at small sizes, in a zoo whose SmolLM2 models are tiny and random.

No assertion depends on a timing. `check_pairing` needs a trained drafter, so tests/test_real_models.py runs it.
"""

import io
import json
import re
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import bench
from bench import (
    acceptance,
    cpu_9b,
    cpu_kernels,
    cpu_spills,
    edit,
    families,
    features,
    images,
    kv_quality,
    limits,
    llama_cpp,
    llama_cpp_build,
    long_context,
    mac_projection,
    metal_counts,
    metal_sources,
    peers,
    random_9b,
    random_drafter,
    serving,
    sql_prompts,
    streams,
    verify_cost,
)
from mlx_spec import load, stream_generate
from mlx_spec.datasets.prompt_files import read_prompts
from mlx_spec.zoo import cards
from tests.support.images import OTHER_PICTURE, PICTURE, QWEN
from tests.support.models import FIXTURES

pytestmark = pytest.mark.cpu_kernels  # The figures of the scripts are from Linux, and several read /proc.

PROMPTS = Path(bench.__file__).with_name("languages.txt")
CARD = """
checked = "random weights"
structure = {{ model_type = "none" }}
drafters = [{{ bundled = "pair", least_tokens_per_pass = 0 }}]

[target]
bundled = "{target}"
quantize = 4
download_gb = 0
memory_gb = 0
context_length = 8192
tools = false
thinking = false
"""
TINY_9B = {
    "HIDDEN_SIZE": 128,
    "INTERMEDIATE_SIZE": 128,
    "VOCAB_SIZE": 512,
    "MASK_TOKEN": 500,
    "TARGET_LAYERS": 8,
    "TARGET_LAYER_IDS": [1, 5],
    "DRAFT_LAYERS": 2,
    "DRAFT_HEADS": 2,
    "DRAFT_KV_HEADS": 1,
    "WEAVER_SIZE": 512,
}


def run_main(script, *arguments, **constants):
    """Run a script with these command-line arguments, and with these values in place of its constants."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__name__, *map(str, arguments)])
        for name, value in constants.items():
            patch.setattr(script, name, value)
        script.main()


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("llama", bits=0, head_dim=64, num_hidden_layers=4, max_position_embeddings=8192)


@pytest.fixture(scope="module", autouse=True)
def zoo(target, tmp_path_factory):
    """Make both SmolLM2 models the tiny one, with the pair that `bench.random_drafter` writes for it."""
    folder = tmp_path_factory.mktemp("zoo")
    for name in ("smollm2-360m", "smollm2-135m"):
        (folder / f"{name}.toml").write_text(CARD.format(target=target))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "CARDS_FOLDER", folder)
        cards.all_cards.cache_clear()
        try:
            run_main(random_drafter, folder / "pair")
            yield folder
        finally:
            cards.all_cards.cache_clear()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Return a function like `run_main` that returns what the script has printed."""
    monkeypatch.chdir(tmp_path)

    def run_script(script, *arguments, **constants):
        run_main(script, *arguments, **constants)
        return capsys.readouterr().out

    return run_script


@pytest.fixture(scope="module")
def tiny_9b(tmp_path_factory):
    """Return a folder in which `random_9b` has written small weights. The scripts take those for the full ones."""
    folder = tmp_path_factory.mktemp("9b")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in TINY_9B.items():
            patch.setattr(random_9b, name, value)
        random_9b.write(folder)
    return folder


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_the_list_in_the_package_names_every_script():
    paths = Path(bench.__file__).parent.glob("*.py")
    scripts = {path.stem for path in paths if "\ndef main()" in path.read_text()}
    assert set(re.findall(r"^    (\w+) ", bench.__doc__, re.MULTILINE)) == scripts


@pytest.mark.slow
def test_images_times_both_questions_the_descriptions_and_a_refusal(run, zoo):
    (zoo / "smolvlm-500m.toml").write_text(
        CARD.format(target=FIXTURES / QWEN).replace('bundled = "pair"', 'bundled = "none"')
    )
    cards.all_cards.cache_clear()
    out = run(images, PICTURE, OTHER_PICTURE)
    assert re.findall(r"^First token, (\w+) question", out, re.MULTILINE) == ["first", "second"]
    assert "same text: True" in out and "Refused in" in out


def test_families_times_one_model_under_three_labels(run):
    out = run(families, "relabelled", TURNS=1, STEPS=1)
    assert re.findall(r"^(\w+): prefill [\d.]+ ms, step", out, re.MULTILINE) == ["llama", "smollm3", "wrapped"]


@pytest.mark.slow
def test_families_runs_a_qwen4_with_a_larger_table(tmp_path, capsys):
    families.table(tmp_path, large_bytes=2**22, prompt_tokens=20)
    assert numbers(r"A table of (\d+) MB: a peak", capsys.readouterr().out) == [1, 4]


def test_the_random_drafter_is_used_and_is_useless():
    model, tokenizer = load("smollm2-360m", lookup=False)
    assert model.drafter == model.weaver == "pair (bundled)"
    *_, last = stream_generate(model, tokenizer, "Hello", 30, tree_size=4)
    assert last.stats.tokens_per_pass < 1.2


def test_acceptance_has_a_row_for_each_file_and_reuses_its_replies(run):
    out = run(acceptance, "replies", 2, PROMPTS, MAX_TOKENS=12)
    header, row = (line.split(" | ") for line in out.splitlines())
    assert header == ["prompts", "Weaver, 8", "Weaver, 16", "Tree, 8", "Chain, 8", "Weaver, 8, at 0.7"]
    assert row[0] == "languages"
    assert all(1 <= float(cell) < 1.5 for cell in row[1:])

    stored = {path: path.read_bytes() for path in Path("replies").rglob("*") if path.is_file()}
    flags = "--wide-steps", "--first-tokens", 128, "--arm", "Weaver, 16"
    assert re.fullmatch(
        r"prompts \| Weaver, 16\nlanguages \| 1\.\d\d\n", run(acceptance, "replies", 2, PROMPTS, *flags)
    )
    assert stored and stored == {path: path.read_bytes() for path in stored}


def test_verify_cost_gives_each_size_in_plain_steps(run):
    out = run(verify_cost, "smollm2-360m", TREE_SIZES=[1, 4], REPEATS=1)
    assert re.findall(r"(\w+ \d+) +[\d.]+ ms", out) == ["verify 1", "verify 4", "draft 4"]
    assert numbers(r"([\d.]+) plain steps", out)[0] == 1


def test_edit_gets_the_same_text_with_drafting(run):
    out = run(edit, FIELDS=["name"], TAIL="")
    assert len(re.findall(r"like the file; same text: True\n.* plain, [\d.]+x drafted", out)) == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("warm_turn", r"first token after [\d.]+ s from cold, and [\d.]+ s in the next turn: \d+x"),
        ("schema", r"[\d.]+ tok/s with it and [\d.]+ without, on \d+ tokens"),
        ("rendering", r"[\d.]+% of the time at the start, .* [\d.]+% at the end"),
        ("growth", r"5 \+ 6 tokens: \d+ kB a position, .*; 50 \+ 60 tokens: .* ms a draft"),
        ("rejection", r"exact 1\.\d\d, rejection 1\.\d\d tokens per pass"),
        ("wrapper", r"[\d.]+ tok/s through a WrappedTarget, and [\d.]+ in mlx-lm"),
    ],
    ids=list(features.MEASUREMENTS),
)
def test_each_feature_is_measured_beside_its_baseline(run, name, expected):
    sizes = {
        "BUILT_IN_PROMPTS": features.BUILT_IN_PROMPTS[:1],
        "HISTORY_TOKENS": 100,
        "RENDERED_TOKENS": 100,
        "USUAL_PROMPT_TOKENS": 5,
        "USUAL_REPLY_TOKENS": 6,
        "SCHEMA_REPEATS": 1,
        "WRAPPER_REPEATS": 1,
        "WRAPPER_TOKENS": 3,
    }
    assert re.fullmatch(f"{name}: {expected}\n", run(features, name, **sizes))


def test_long_context_shows_that_a_budget_holds_less(run):
    out = run(long_context, "budget", BUDGET=256, PROMPT_LENGTHS=[1500], TURNS=1)
    assert re.findall(r"kv_budget=(\w+), after 1500 tokens", out) == ["256", "None"]
    limited, full = numbers(r"(\d+) MB for the target", out)
    assert limited < full


def test_long_context_times_each_number_of_bits(run):
    out = run(long_context, "kv_bits", QUANTIZED_LENGTHS=[40, 80], STEP_REPEATS=1)
    cases = re.findall(r"After (\d+) tokens, (\d) rows: .* 8 bits [\d.]+x, 4 bits [\d.]+x, 2 bits [\d.]+x", out)
    assert cases == [(length, rows) for length in ("40", "80") for rows in "148"]


def test_long_context_gets_the_same_token_from_disk(run):
    assert "Same token: True" in run(long_context, "disk", STORED_TOKENS=600)
    assert list(Path().iterdir()) == []


def test_long_context_counts_the_caches_of_the_9b(run):
    # The target has 8 layers of 4 KV heads of 256, and the drafter 1 of 8 heads of 128. A key or a value has 2 bytes.
    kib = 2 * 2 * (8 * 4 * 256 + 8 * 128) / 1024
    assert f"Each token beyond 4096 takes {kib:.1f} KiB" in run(long_context, "bytes_9b")


@pytest.mark.parametrize(("budget", "is_cut"), [(256, True), (2048, False)])
def test_kv_quality_changes_only_with_a_limit_below_the_length(run, budget, is_cut):
    out = run(kv_quality, "--budget", budget, "--tokens", 700, TOPICS=["types"], MODULES=[])
    full, window, limited = re.findall(r"mean +(loss .*)", out)
    assert (window != full, limited != full) == (is_cut, is_cut)


def test_kv_quality_has_the_losses_of_mlx_lm(target):
    tokens = [7 * index % 500 for index in range(kv_quality.STEP + 20)]
    logits = mlx_lm.load(str(target))[0](mx.array([tokens[:-1]]))[0]
    expected = mx.logsumexp(logits, axis=1) - logits[mx.arange(len(logits)), mx.array(tokens[1:])]
    model, _ = load(target, drafter=None, precise=True)
    with kv_quality.engine_stream():
        losses, _ = kv_quality.read(model, kv_quality.SequenceState(model.target, drafter=None), tokens)
    assert losses == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_sql_prompts_are_distinct_and_can_be_read(run):
    Path("sql.jsonl").write_text(run(sql_prompts))
    texts = {prompt.messages[0]["content"] for prompt in read_prompts(Path("sql.jsonl"))}
    assert len(texts) == 400
    assert "Find the second largest salary in employees with SQL." in texts


def test_cpu_9b_gets_the_same_text_with_drafting(run, tiny_9b):
    out = run(cpu_9b, tiny_9b)
    assert "Drafted text equals plain text: True" in out
    assert re.findall(r"(\w+ \d+) +[\d.]+ ms", out) == ["verify 1", "verify 4", "draft 4", "verify 8", "draft 8"]
    assert "Peak resident memory" in out


def test_cpu_kernels_gives_each_kernel_a_share_of_a_limit(run):
    out = run(cpu_kernels, LAYERS=1, MATMUL_ROWS={6: [1, 16]}, ATTENTION_ROWS={64: [8]}, REPEATS=1)
    names = re.findall(r"^(.*?) +[\d.]+ ms +\d+% of the (?:memory|int8|float32) limit$", out, re.MULTILINE)
    assert names == ["6-bit matmul, rows: 1", "6-bit matmul, rows: 16", "attention after 64, rows: 8"]


def test_cpu_spills_counts_only_vectors_on_the_stack_in_loops_that_multiply(capsys):
    multiplies = ["vpdpbusd %zmm1, %zmm2, %zmm3"] * 4
    spill = "vmovaps %zmm0, 64(%rsp)"
    loops = [[*multiplies, spill, spill], [*multiplies, "movq %rax, 8(%rsp)"], [spill]]
    lines = ["_ZN10Int8Matmul3runEv:"]
    for number, body in enumerate(loops):
        lines += [f".L{number}:", *body, f"jne .L{number}"]
    cpu_spills.report("avx512", lines)
    assert "Int8Matmul    1 of 2 loops spill, at worst 2 times for 4 multiplies" in capsys.readouterr().out


@pytest.mark.slow
def test_cpu_spills_finds_the_loops_of_both_kernels(run):
    loops = numbers(r"of (\d+) loops spill", run(cpu_spills, "--build", "portable"))
    assert len(loops) == 2 and min(loops) > 0


def test_llama_cpp_takes_turns_with_a_program_that_is_already_built(run):
    sources = f"{llama_cpp_build.SOURCE_PACKAGE}-{llama_cpp_build.SOURCE_VERSION}"
    program = Path("built", sources, "build-native/bin/llama-bench")
    program.parent.mkdir(parents=True)
    # In place of llama.cpp, this reports 60 tok/s divided by its eighth argument, which is the number of threads.
    program.write_text("""#!/bin/sh\necho "[{\\"avg_ts\\": $((60 / $8))}]"\n""")
    program.chmod(0o755)
    Path("built/smollm2-360m.gguf").touch()
    out = run(llama_cpp, "built", PROMPTS, 3, MAX_TOKENS=6)
    assert "llama.cpp is fastest with 1 threads" in out
    assert re.search(r"llama.cpp, plain +60.0 tok/s over 3 turns", out)
    assert re.findall(r"ours, (\w+) .* over (\d) turns", out) == [("drafted", "3"), ("plain", "3"), ("prefill", "2")]


def test_the_weights_for_llama_cpp_are_read_as_mlx_reads_them(tmp_path):
    weights = {str(dtype): mx.random.normal((3, 8)).astype(dtype) for dtype in (mx.bfloat16, mx.float16, mx.float32)}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights, {"format": "mlx"})
    read = dict(llama_cpp_build._read_safetensors(tmp_path / "model.safetensors"))
    assert {name: array.tolist() for name, array in read.items()} == {name: w.tolist() for name, w in weights.items()}


def test_the_reordered_heads_give_the_same_scores_under_the_rope_of_llama_cpp():
    def scores(weight, rotates_pairs):
        heads = mx.array(weight.T).reshape(5, 2, 8).swapaxes(0, 1)  # Each of the 5 inputs stands for a position.
        rotated = mx.fast.rope(heads, 8, traditional=rotates_pairs, base=100, scale=1, offset=0)
        return rotated @ rotated.swapaxes(1, 2)

    weight = np.random.default_rng(0).normal(size=(16, 5)).astype(np.float32)
    reordered = llama_cpp_build._interleave_rope(weight, heads=2)
    assert mx.allclose(scores(reordered, rotates_pairs=True), scores(weight, rotates_pairs=False), atol=1e-4)


def test_the_files_for_the_peers_give_mlx_lm_our_text(tmp_path, monkeypatch):
    peers.write_files(tmp_path / "target", tmp_path / "pair")
    ours, tokenizer = load("smollm2-360m", precise=True)
    theirs = mlx_lm.stream_generate(mlx_lm.load(str(tmp_path / "target"))[0], tokenizer, [1, 2, 3], 8)
    expected = [response.token for response in stream_generate(ours, tokenizer, [1, 2, 3], 8)]
    assert [response.token for response in theirs] == expected

    monkeypatch.setattr(peers, "MAX_TOKENS", 8)
    exported, _ = load(tmp_path / "target", drafter=tmp_path / "pair", lookup=False, precise=True)
    assert exported.weaver is not None
    assert peers.our_reply(exported, tokenizer, [1, 2, 3]) == (7, 7)


@pytest.mark.slow
def test_serving_gets_the_right_answer_to_every_kind_of_request(run, tiny):
    sizes = {"CLIENTS": 2, "TIMED_REQUESTS": 2, "MIXED_REQUESTS": 40, "REQUESTS_PER_MEMORY_READING": 20}
    out = run(serving, PROMPTS, MODEL_NAME=tiny(max_position_embeddings=8192), **sizes)
    setups = re.findall(r"^(.*?) +[\d.]+ tok/s$", out, re.MULTILINE)
    assert setups == [
        "library",
        "one client",
        "eight clients",
        "eight clients, no drafting",
        "mlx_lm.server, one client",
    ]
    assert set(re.findall(r"'([\w ]+)': \d+", out)) == set(serving.MIXED_KINDS)
    assert re.search(r"after every 20: \d+/\d+ \d+/\d+$", out)


@pytest.mark.slow
def test_limits_has_every_case_refused(run):
    rows = [line.split(" | ") for line in run(limits).splitlines()[2:]]
    outcomes = {name.removeprefix("| "): outcome for name, _, _, outcome in rows}
    assert len(outcomes) == 18
    assert re.match(
        r"[1-9]\d* got 429, and then a small request got 200", outcomes.pop("200 unfinished uploads of 2.5 MB")
    )
    for name, outcome in outcomes.items():
        assert re.search(r"^400: |The prompt has", outcome), name


@pytest.mark.slow
@pytest.mark.metal
def test_the_projection_reads_the_counts(run, tiny_9b, monkeypatch):
    out = run(metal_counts, tiny_9b, "--arms", "metal", "metal-m2", "mlx-lm", "--parts", "round", "plain", "prefill")
    counts = json.loads(out)
    assert counts["metal"]["prefill"]["more_bytes_for_the_drafter"] > 0
    assert counts["metal"]["plain"]["dispatches"] < counts["mlx-lm"]["plain"]["dispatches"]

    monkeypatch.setattr(sys, "stdin", io.StringIO(out))
    rows = re.findall(r"\| (M.*?) \| (\d+) \| .* \| (\d+)-(\d+) \|", run(mac_projection))
    assert [chip for chip, *_ in rows] == ["M1", "M2", "M1 Pro", "M1 Max", "M5", "M5 Max"]
    for chip, nodes, shortest, longest in rows:
        assert int(nodes) == (16 if chip.startswith("M5") else 8)
        assert 0 < int(shortest) <= int(longest)


def test_the_projection_of_a_round_that_only_reads_memory(run, monkeypatch):
    amounts = ("bytes_read_once", "stored_bytes_read_once", "bytes_written", "lane_operations", "tensor_flops")
    launch = dict.fromkeys(amounts, 0) | {"name": "other", "stored_bytes_read": 1.22e9, "threadgroups": 5}
    launches = [launch | {"count": 3, "dispatches": 1}]
    counts = {"launches": launches, "gap_milliseconds": {"draft": 2}, "python_milliseconds": 4}
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps({"metal": {"round": counts}})))
    # At 122 GB/s the launches take 30 ms, and twice that on 5 of 10 cores. The waits add 3 ms to 60 / 75% and 60 / 59%.
    assert "| M5 | 16 | 30 | 0 | 83-105 |" in run(mac_projection)


@pytest.mark.slow
@pytest.mark.metal
def test_metal_sources_writes_a_folder_for_each_chip(run, tiny_9b):
    chips = {"m2": metal_sources.M2}
    (count,) = numbers(r"m2: (\d+) specializations", run(metal_sources, tiny_9b, "sources", CHIPS=chips))
    assert len(list(Path("sources/m2").glob("*.metal"))) == count > 0
    assert Path("sources/include", metal_sources.HEADERS, "utils.h").exists()


@pytest.mark.parametrize(("mode", "unit"), [("passes", "tokens per pass"), ("speed", "tok/s")])
def test_streams(run, mode, unit):
    out = run(streams, "smollm2-360m", mode, "german", MAX_TOKENS=6, EARLIER_PROMPTS=22)
    assert "german: 2 replies" in out
    assert re.findall(rf"  (.*): [\d.]+ {unit}", out)[:3] == ["no drafter", "default", "lookup=False"]
