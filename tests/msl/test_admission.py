import json
import platform
from dataclasses import replace

import mlx.core as mx
import pytest
from huggingface_hub import constants

from mlx_spec import load, probe, stream_generate
from mlx_spec.cli.main import run
from mlx_spec.kernels import select
from mlx_spec.kernels.metal import admission as admission_module
from mlx_spec.kernels.metal.admission import Admission
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import Library
from mlx_spec.kernels.metal.trials import TRIALS, Sizes
from mlx_spec.zoo import targets
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.hub import Source
from tests.support.metal import M2, compiler
from tests.support.models import FIXTURES, HYBRID

pytestmark = pytest.mark.metal

SMALL = Sizes(hidden=128, vocabulary=1100, pool=16, context=40, key_heads=1, head_dim=64, links=2)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))


def admission(edit=lambda source: source, ours=1.0, chip=M2):
    """With every source passed through `edit`, and a clock on which the twin takes 2 seconds."""
    compile_kernel, times = compiler(), iter([ours, 2.0] * 10**4)
    library = Library(lambda source, **others: compile_kernel(source=edit(source), **others))
    return Admission(library, chip, SMALL, clock=lambda _: next(times))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("name", TRIALS)
def test_a_sound_and_fast_kernel_is_admitted(name, dtype, caplog):
    assert admission().verdict(name, dtype) == admission_module.Verdict("admitted", "", 1000, 2000)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("attention", "visible[row * pending + key]", "key <= row"),
        ("delta_net", "known += gram[t][j] * u[j];", ""),
        ("delta_net", "g * s[i] + u", "s[i] + u"),
        ("frontier", "+ logprob;", ";"),
        ("gumbel", "keys[2 * row + 1]", "0u"),
        ("matmul_8", "& 15u", "& 7u"),
        ("rescore", "depths[node] * pool + ", ""),
        ("rotate", "* signs[up]", ""),
        ("sample", "temperature * ", "0.0f * "),
        ("top_k", " - precise::log(sum)", " * INFINITY"),
    ],
)
def test_a_wrong_kernel_gives_one_warning(name, old, new, caplog):
    judge = admission(lambda source: source.replace(old, new))
    assert not judge.admits(name, mx.bfloat16)
    assert judge.verdict(name, mx.bfloat16).outcome == "wrong"
    assert len(caplog.records) == 1


def test_a_slow_kernel_is_passed_over_in_silence(caplog):
    judge = admission(ours=3.0)
    assert (judge.admits("gumbel", mx.float32), judge.verdict("gumbel", mx.float32).outcome) == (False, "slower")
    assert not caplog.text


def test_verdicts_are_kept_for_the_chip_and_macos(caplog, tmp_path):
    assert "error:" in admission(lambda source: source + "nonsense").verdict("gumbel", mx.float32).detail
    assert admission().verdict("gumbel", mx.float32).outcome == "failed"
    assert len(caplog.records) == 1
    assert admission(chip=replace(M2, macos="26.0")).admits("gumbel", mx.float32)
    for path in tmp_path.rglob("*.json"):
        path.write_text('{"format_version": 1, "verdicts": [{"kernel": 3}]}')
    assert admission().admits("gumbel", mx.float32)


@pytest.mark.parametrize("source", ["attention_merge", "delta_commit", "grow", "matmul_simd", "sample"])
def test_a_kernel_that_fails_later_hands_over_in_mid_reply(source, monkeypatch, caplog):
    options = {"drafter": FIXTURES / "dflash", "weaver": FIXTURES / "weaver_v2", "bits": 4, "precise": True}
    settings = {"max_tokens": 6, "temperature": 0.8, "seed": 1, "tree_size": 4}
    judge = admission()
    monkeypatch.setattr(judge, "_judge", lambda *_: admission_module.Verdict("admitted"))
    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_admission", lambda: judge)
    model, tokenizer = load(HYBRID, **options)
    expected = [
        r.token for r in stream_generate(load(HYBRID, backend="mlx", **options)[0], tokenizer, "abc d", **settings)
    ]

    responses = stream_generate(model, tokenizer, "abc d", **settings)
    taken = [next(responses).token, next(responses).token]
    working, calls = judge.library._kernels[source], iter([True])

    def breaks_at_its_second_call(**arguments):
        if next(calls, False):
            judge.library._proven = type("Forgetful", (set,), {"add": lambda *_: None})()
            return working(**arguments)
        raise RuntimeError("Thread group size (256) is greater than the maximum allowed")

    judge.library._kernels[source] = breaks_at_its_second_call
    assert taken + [response.token for response in responses] == expected
    assert [f"{source}.metal: Thread group size" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("architecture", "macos", "expected"),
    [
        ("applegpu_g17g", "26.2", True),
        ("applegpu_g18s", "27.0", True),
        ("applegpu_g17g", "26.1.1", False),
        ("applegpu_g16s", "26.2", False),
        ("air64_v27", "26.2", False),
    ],
)
def test_tensor_operations_need_m5_and_a_recent_macos(monkeypatch, architecture, macos, expected):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple", "architecture": architecture})
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    select.metal_admission.cache_clear()
    assert select.metal_admission().backend(mx.bfloat16).tree_size == (16 if expected else 8)
    assert Chip.detect().has_tensor_operations == expected
    select.metal_admission.cache_clear()


def test_doctor_reports_and_switches(monkeypatch, capsys):
    def doctor(*arguments):
        status = run(["doctor", *arguments])
        return status, capsys.readouterr().out

    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_admission", lambda: Admission(Library(compiler()), M2, SMALL))
    off = [flag for name in TRIALS if name != "gumbel" for flag in ("--disable", name)]
    status, text = doctor(*off)
    assert (status, text.count("ms, twin"), text.count("\ngumbel ")) == (0, 3, 3)
    assert not admission().admits("top_k", mx.float32)

    monkeypatch.setattr(select, "metal_admission", admission)
    report = json.loads(doctor("--enable", "top_k", "--recheck", "--json")[1])
    assert [(e["kernel"], e["verdict"]["milliseconds"]) for e in report["verdicts"]] == [("gumbel", 1000)] * 3 + [
        ("top_k", 1000)
    ] * 3
    assert doctor("--disable", "nonsense")[0] == 2


def test_a_first_load_runs_the_trials_and_the_probe(monkeypatch, tmp_path, caplog):
    judge, card = admission(), all_cards()["qwen3.5-9b"]
    bundle = replace(card.pairings[0], drafter=Source(str(FIXTURES / "uzu_bundle")), least_tokens_per_pass=1.0)
    card = replace(card, target=Source(str(HYBRID)), quantize=4, memory_gb=0, pairings=(bundle,))
    monkeypatch.setattr(targets, "default_card", lambda: card)
    monkeypatch.setattr(probe, "PASSES", 2)
    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_admission", lambda: judge)
    model, _ = load()
    assert (model.backend, model.drafter, model.weaver) == ("metal", bundle.name, bundle.name)
    assert {(e["kernel"], e["verdict"]["outcome"]) for e in judge.entries()} == {(name, "admitted") for name in TRIALS}
    assert len(list(tmp_path.rglob("verdicts/*.json"))) == 1
    assert not caplog.text
