"""A load on the metal backend does all the compiling and autotuning, so that no reply has to."""

import mlx.core as mx
import pytest

from mlx_spec import load, stream_generate
from mlx_spec.drafters import draft_vocabulary
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.workloads import WORKLOADS
from tests.support.mac import M2, SMALL_WORKLOADS, FixedAutotuner
from tests.support.metal import compiler, metal_backend, use_autotuner
from tests.support.models import FIXTURES, HYBRID

pytestmark = pytest.mark.metal


def mostly_zeros_compiler(name, **source):
    """Only the shapes of the launches matter here. So only the kernels that decide a tree's shape really run."""
    if name in ("mlx_spec_top_k", "mlx_spec_grow"):
        return compiler()(name=name, **source)
    return lambda output_shapes, output_dtypes, **_: list(map(mx.zeros, output_shapes, output_dtypes))


def runs_on_the_reference(case):
    """Return True, after checking that the case's workload can be built at all."""
    WORKLOADS[case.kernel](Backend(case.dtype), SMALL_WORKLOADS, **case.workload_shape)()
    return True


@pytest.mark.parametrize("drafter", ["uzu_bundle", "qwen3_5_mtp_split"])
def test_a_hybrid_with_a_drafter_is_ready_for_any_reply(drafter, monkeypatch, empty_cache, caplog):
    autotuner = FixedAutotuner(mostly_zeros_compiler, M2, is_faster=runs_on_the_reference)
    library = autotuner.library
    use_autotuner(monkeypatch, autotuner)
    model, tokenizer = load(HYBRID, drafter=FIXTURES / drafter, bits=4)
    unused = set(WORKLOADS) - {case.kernel for case in autotuner.results()}
    assert unused == (set() if model.weaver else {"rescore", "rotate"})
    assert Autotuner(library, M2).results() == autotuner.results()  # so a later process autotunes nothing

    counts = library.autotune_runs, library.compilations
    for length, options in ((1, {"tree_size": 16}), (13, {"temperature": 0.7, "top_p": 0.9}), (200, {"tree_size": 6})):
        assert len(list(stream_generate(model, tokenizer, [5, 6] * length, 20, **options))) == 20
    assert (library.autotune_runs, library.compilations) == counts
    assert not caplog.text


def test_a_published_drafter_is_ready_for_text_inside_and_outside_its_draft_vocabulary(monkeypatch, empty_cache):
    monkeypatch.setattr(draft_vocabulary, "FIRST_TOKENS", 192)
    autotuner = FixedAutotuner(mostly_zeros_compiler, M2)
    library = autotuner.library
    use_autotuner(monkeypatch, autotuner)
    model, tokenizer = load(HYBRID, drafter=FIXTURES / "uzu_bundle", bits=4, lookup=False)
    assert model.trained_drafter.vocabulary is not None

    cases = set(autotuner.results())
    compilations = library.compilations
    # These have no token outside the vocabulary, then a few, and then so many that the whole head is used.
    for prompt in ([5, 6], [5, 300, 301], list(range(300, 320))):
        assert len(list(stream_generate(model, tokenizer, prompt, 20, tree_size=16))) == 20
        assert set(autotuner.results()) == cases
        assert library.compilations == compilations


def test_no_work_is_submitted_during_a_warm_up(monkeypatch):
    backend = metal_backend()
    submitted = []
    monkeypatch.setattr(mx, "async_eval", submitted.append)
    with backend.warming_up():
        backend.submit("during")
    backend.submit("after")
    assert submitted == ["after"]
