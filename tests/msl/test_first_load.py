"""A load on the metal back end does all the compiling and racing, so that no reply has to."""

import mlx.core as mx
import pytest

from mlx_spec import load, stream_generate
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.compare import AutotuneResult
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.workloads import TRIALS
from tests.support.mac import M2, SMALL_TRIALS
from tests.support.metal import compiler, use_admission
from tests.support.models import FIXTURES, HYBRID

pytestmark = pytest.mark.metal


def hollow_compiler(name, **source):
    """Only the shapes of the launches matter here. So only the kernels that decide a tree's shape really run."""
    if name in ("mlx_spec_top_k", "mlx_spec_grow"):
        return compiler()(name=name, **source)
    return lambda output_shapes, output_dtypes, **_: list(map(mx.zeros, output_shapes, output_dtypes))


class AdmitsAllThatCanBeTried(Autotuner):
    def _judge(self, case):
        self.library.trials += 1
        TRIALS[case.kernel](Backend(case.dtype), SMALL_TRIALS, **dict(case.shape))()
        return AutotuneResult("admitted")


@pytest.mark.parametrize("drafter", ["uzu_bundle", "qwen3_5_mtp_split"])
def test_a_hybrid_with_a_drafter_is_ready_for_any_reply(drafter, monkeypatch, empty_cache, caplog):
    library = MetalLibrary(hollow_compiler)
    judge = AdmitsAllThatCanBeTried(library, M2)
    use_admission(monkeypatch, judge)
    model, tokenizer = load(HYBRID, drafter=FIXTURES / drafter, bits=4)
    unused = set(TRIALS) - {case.kernel for case in judge.verdicts()}
    assert unused == (set() if model.weaver else {"rescore", "rotate"})
    assert Autotuner(library, M2).verdicts() == judge.verdicts()  # so a later process runs no trial

    counts = library.trials, library.compilations
    for length, options in ((1, {"tree_size": 16}), (13, {"temperature": 0.7, "top_p": 0.9}), (200, {"tree_size": 6})):
        assert len(list(stream_generate(model, tokenizer, [5, 6] * length, 20, **options))) == 20
    assert (library.trials, library.compilations) == counts
    assert not caplog.text
