import platform

import mlx.core as mx
import pytest

from mlx_spec import MlxSpecError, generate, load
from mlx_spec.kernels import select
from mlx_spec.kernels.cpu import library


@pytest.fixture
def uncached():
    functions = library.best_library, library._launcher
    for function in functions:
        function.cache_clear()
    yield
    for function in functions:
        function.cache_clear()


@pytest.mark.cpu_kernels
def test_the_kernels_were_built_and_are_chosen(llama):
    assert llama[0].backend == "cpu"


@pytest.mark.cpu_kernels
def test_without_a_build_the_reference_implementations_run_with_a_warning(tiny, monkeypatch, caplog, uncached):
    expected = generate(*load(tiny(), precise=True), "abc", max_tokens=8)
    library.best_library.cache_clear()
    library._launcher.cache_clear()
    monkeypatch.setattr(library, "_compiled", lambda name: None)
    model, tokenizer = load(tiny())
    assert (model.backend, model.target.backend.first_draft_budget) == ("mlx", 1)
    assert "install g++" in caplog.text
    assert generate(model, tokenizer, "abc", max_tokens=8) == expected
    with pytest.raises(MlxSpecError, match="were not built"):
        load(tiny(), backend="cpu")


@pytest.mark.cpu_kernels
def test_a_build_for_another_mlx_is_not_used(monkeypatch, caplog, uncached):
    monkeypatch.setattr(mx, "__version__", "0.99.0")
    assert select.select_backend("auto", mx.float32, precise=False).name == "mlx"
    assert "reinstall" in caplog.text


def test_a_gpu_keeps_the_models_dtype_but_never_drafts_in_float16(monkeypatch):
    monkeypatch.setattr(select, "on_gpu", lambda: True)
    backend = select.select_backend("mlx", mx.float16, precise=False)
    assert (backend.name, backend.dtype, backend.for_drafter().dtype) == ("mlx", mx.float16, mx.bfloat16)
    assert select.select_backend("mlx", mx.float16, precise=True).dtype == mx.float32


@pytest.mark.cpu_kernels  # On a Mac and under --mac, the tests replace the function that this runs.
def test_the_autotuner_of_a_real_mac_is_made_for_the_detected_chip(monkeypatch, empty_cache):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple M5", "architecture": "applegpu_g17g"})
    monkeypatch.setattr(platform, "mac_ver", lambda: ("26.2", ("", "", ""), "arm64"))
    monkeypatch.setattr(select, "has_metal", lambda: True)
    monkeypatch.setattr(select, "metal_autotuner", select.metal_autotuner.__wrapped__)  # without its cache
    backend = select.select_backend("auto", mx.bfloat16, precise=False)
    assert (backend.name, backend.dtype, backend.first_draft_budget) == ("metal", mx.bfloat16, 16)
