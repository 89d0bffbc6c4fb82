"""A load on the metal backend gets every kernel ready that a reply needs, and does little else."""

import threading

import mlx.core as mx
import pytest

from mlx_spec import batch_generate, load, stream_generate
from mlx_spec.cli.repl import replies
from mlx_spec.drafters import draft_vocabulary
from mlx_spec.kernels.metal.selection import MAX_URGENT_RACES, MAX_URGENT_VARIANTS
from mlx_spec.kernels.metal.workloads import WORKLOADS
from mlx_spec.loading.warm_up import warm_up
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.server import worker
from mlx_spec.targets.native.decoder import NativeTarget
from tests.msl.kernels.common import slow
from tests.support.golden import target_of
from tests.support.mac import M2, M3_MAX, M5, TrustingAutotuner, gather_mm_as_on_a_gpu, zeros_compiler
from tests.support.metal import compiler, metal_backend, use_autotuner
from tests.support.models import FIXTURES, GEMMA4_EXPERTS, HYBRID, QWEN4_DENSE, QWEN4_MLX
from tests.support.serving import worker_for

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]

REPLIES = [
    (1, {"tree_size": 16}),
    (13, {"temperature": 0.7, "top_p": 0.9}),
    (90, {"tree_size": 4}),
    (4, {"tree_size": 2}),
]
# Their index budget is 16 positions, which the first reply stays within and the others pass.
QWEN4_FIXTURES = {"qwen4": QWEN4_DENSE, "qwen4_moe": QWEN4_MLX}


def mostly_zeros_compiler(name, **source):
    """Only the shapes of the launches matter here. So only the kernels that decide a tree's shape really run."""
    if name in ("mlx_spec_top_k", "mlx_spec_grow"):
        return compiler()(name=name, **source)
    return zeros_compiler()


def start(monkeypatch, chip, *arguments, **options):
    """Load a model as a new process would."""
    autotuner = TrustingAutotuner(mostly_zeros_compiler, chip)
    use_autotuner(monkeypatch, autotuner)
    return autotuner, *load(*arguments, **options)


def assert_ready(autotuner, model, tokenizer, prompts_and_options):
    """Check that these replies compile and race nothing, and that none of their calls lacks its kernel."""
    before = autotuner.library.compilations, autotuner.results()
    for prompt, options in prompts_and_options:
        assert len(list(stream_generate(model, tokenizer, prompt, 12, **options))) == 12
    autotuner.prepare()
    assert (autotuner.library.compilations, autotuner.results().keys() - before[1].keys()) == (before[0], set())


@pytest.mark.parametrize(
    ("chip", "drafter"),
    [
        (M5, "uzu_bundle"),
        (M2, "uzu_bundle"),
        (M2, "qwen3_5_mtp_split"),
        (M3_MAX, "dflash2"),
        (M5, "dspark"),
        slow(M5, "dspine"),
        (M2, "target_qwen3_5"),
        (M5, "gemma4_assistant_centroids"),
        slow(M2, "gemma4_assistant"),
        slow(M5, "target_qwen4_moe"),
        slow(M2, "eagle3_speculators"),
        slow(M5, "target_nemotron_h"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_model_with_a_drafter_is_ready_for_any_reply(chip, drafter, monkeypatch, caplog):
    monkeypatch.setattr(mx, "gather_mm", gather_mm_as_on_a_gpu)
    autotuner, model, tokenizer = start(monkeypatch, chip, target_of(drafter), drafter=FIXTURES / drafter, bits=4)
    assert_ready(autotuner, model, tokenizer, [([5, 6] * length, options) for length, options in REPLIES])
    batch_generate(model, tokenizer, [[5, 6], [7] * 40, [8, 9, 10]], max_tokens=6, tree_size=12)
    assert not [message for message in caplog.messages if "verifies chains" not in message]
    if drafter == "uzu_bundle":
        used = {choice.selected.kernel for choice in autotuner._selection.choices.values() if choice.selected}
        assert set(WORKLOADS) - used - {"experts", "index_scores"} == (set() if chip is M5 else {"matmul_32"})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_traditional": True}),
        ("qwen3", {"tie_word_embeddings": True, "bits": 8}),
        ("qwen3_5_moe", {}),
        ("gemma3_text", {}),
        slow("gemma4_text", {}),
        ("gpt_oss", {"experts_mode": "mxfp4"}),
        slow("qwen4_moe", {}),
        slow("gemma4_text", GEMMA4_EXPERTS),
        slow("qwen3_moe", {}),
        ("qwen4", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value), "default"),
)
@pytest.mark.parametrize("chip", [M2, M5], ids=lambda chip: chip.name)
def test_other_families_are_ready_too(kind, options, chip, tiny, monkeypatch, caplog):
    folder = QWEN4_FIXTURES.get(kind) or tiny(kind, dtype=mx.bfloat16, **options)
    autotuner, model, tokenizer = start(monkeypatch, chip, folder)
    assert isinstance(model.target, NativeTarget)
    assert_ready(autotuner, model, tokenizer, [([5, 6] * length, options) for length, options in REPLIES])
    called = [choice for choice in autotuner._selection.choices.values() if choice.calls > 1 and choice.selected]
    assert any("sparse" in choice.default.workload_shape for choice in called) == (kind in QWEN4_FIXTURES)
    # Transformers warns about some of the tiny configs.
    assert not [record for record in caplog.records if not record.name.startswith("transformers")]


def test_a_load_races_only_the_heaviest_of_many_kinds_of_matrices(tiny, monkeypatch):
    autotuner, _, _ = start(monkeypatch, M2, tiny("gemma4_text", dtype=mx.bfloat16))
    choices = [choice for choice in autotuner._selection.choices.values() if choice.is_matmul]
    raced = [choice for choice in choices if choice.default in autotuner.results()]
    others = [choice for choice in choices if choice.default.rows in (1, M2.first_tree_size) and choice not in raced]
    assert len(raced) == MAX_URGENT_RACES
    assert sum(len(choice.variants) for choice in raced) <= MAX_URGENT_VARIANTS
    assert min(choice.weights_per_row for choice in raced) >= max(choice.weights_per_row for choice in others)
    assert all(choice.selected for choice in others)


def test_a_published_drafter_is_ready_for_text_inside_and_outside_its_draft_vocabulary(monkeypatch, caplog):
    monkeypatch.setattr(draft_vocabulary, "FIRST_TOKENS", 192)
    autotuner, model, tokenizer = start(monkeypatch, M2, HYBRID, drafter=FIXTURES / "uzu_bundle", bits=4, lookup=False)
    assert model.trained_drafter.vocabulary is not None
    # These have no token outside the vocabulary, then a few, and then so many that the whole head is used.
    prompts = [[5, 6], [5, 300, 301], list(range(300, 320))]
    assert_ready(autotuner, model, tokenizer, [(prompt, {"tree_size": 16}) for prompt in prompts])
    assert not caplog.text


def test_a_quantized_cache_gets_its_kernels_before_the_reply(monkeypatch, tiny, caplog):
    autotuner, model, tokenizer = start(monkeypatch, M2, tiny(dtype=mx.bfloat16))
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 4, "tree_size": 4}
    responses = stream_generate(model, tokenizer, [5, 6] * 4, 12, **options)
    next(responses)
    compilations = autotuner.library.compilations
    list(responses)
    quantized = [choice for choice in autotuner._selection.choices.values() if "bits" in dict(choice.default.shape)]
    assert {choice.selected is None for choice in quantized if choice.default.kernel == "attention"} == {False}
    assert (autotuner.library.compilations, caplog.text) == (compilations, "")


def test_a_later_start_compiles_what_it_needs_and_compares_and_races_nothing(monkeypatch):
    arguments = {"drafter": FIXTURES / "uzu_bundle", "bits": 4}
    first, _, _ = start(monkeypatch, M5, HYBRID, **arguments)
    monkeypatch.setattr(TrustingAutotuner, "_compare", None)
    monkeypatch.setattr(TrustingAutotuner, "_race", None)
    later, model, tokenizer = start(monkeypatch, M5, HYBRID, **arguments)
    assert later.library.compile_seconds.keys() < first.library.compile_seconds.keys()
    assert later.library.compilations == first.library.compilations - 1  # One variant for the head has lost its race.
    assert later.library.launches < 100
    assert_ready(later, model, tokenizer, [([5, 6], {"tree_size": 16})])


@pytest.mark.slow
def test_a_thorough_warm_up_leaves_nothing_to_race(monkeypatch):
    autotuner, model, tokenizer = start(monkeypatch, M2, HYBRID, drafter=FIXTURES / "dflash", bits=4)
    raced_at_load = len(autotuner.results())
    warm_up(model, thoroughly=True)
    assert len(autotuner.results()) > 2 * raced_at_load
    list(stream_generate(model, tokenizer, [5, 6], 100, tree_size=8))
    assert not autotuner.tune_once()


def test_a_kernel_that_a_reply_lacked_is_ready_for_the_next(monkeypatch, tiny):
    autotuner, model, tokenizer = start(monkeypatch, M2, tiny())
    compilations = autotuner.library.compilations
    for _ in stream_generate(model, tokenizer, [5, 6], 3):
        model.target.backend.top_k(mx.zeros((1, 512), mx.bfloat16), 5)  # The load has seen only float32 logits.
        assert autotuner.library.compilations == compilations
    next(stream_generate(model, tokenizer, [5, 6], 3))
    assert autotuner.library.compilations == compilations + 1


@pytest.fixture
def often_used(monkeypatch, tiny):
    """Give a model whose replies have left races to do, and an event that is set once they are all done."""
    autotuner, model, tokenizer = start(monkeypatch, M2, tiny())
    list(stream_generate(model, tokenizer, [5, 6], 80, tree_size=1))
    results = len(autotuner.results())
    is_done = threading.Event()
    tune_once = autotuner.tune_once
    monkeypatch.setattr(autotuner, "tune_once", lambda: tune_once() or is_done.set())
    yield model, is_done
    assert len(autotuner.results()) > results


def test_an_idle_server_tunes(often_used, monkeypatch):
    model, is_done = often_used
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.001)
    thread = worker_for(model, PrefixCache(1, 2**20), max_running=1, max_waiting=1)
    thread.start()
    assert is_done.wait(120)
    thread.stop()
    thread.join()


def test_a_chat_tunes_while_it_waits_for_the_user(often_used, monkeypatch):
    model, is_done = often_used
    monkeypatch.setattr(replies, "IDLE_SECONDS", 0.001)
    chat = replies.Replies(type("State", (), {"model": model}))
    with chat.tuning_meanwhile():
        assert is_done.wait(120)
    chat.close()


def test_no_work_is_submitted_during_a_dry_run(monkeypatch):
    backend = metal_backend()
    submitted = []
    monkeypatch.setattr(mx, "async_eval", submitted.append)
    with backend.dry_run():
        backend.for_drafter().submit("during")
    backend.submit("after")
    assert submitted == ["after"]
