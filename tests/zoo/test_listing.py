import pytest

from mlx_spec import load
from mlx_spec.cli.commands.models import models
from mlx_spec.cli.listing import list_models
from mlx_spec.cli.loading import describe_model
from mlx_spec.zoo.usage import remember_use
from tests.support.models import edit_json, write_model


def test_the_table_of_models_has_a_legend(capsys):
    models()
    table, notes = capsys.readouterr()
    assert {line.split()[-1] for line in table.split("\n\n")[0].splitlines()} == {"tested", "real", "tiny"}
    assert "…" not in table and '"tiny" if only' in notes
    assert "kimi-k2.5 needs --trust-remote-code and the Python package tiktoken." in notes


@pytest.mark.parametrize(
    ("kind", "model_type", "layers"),
    [("llama", "llama", "native"), ("llama", "mistral", "native"), ("phi3", "phi3", "wrapped")],
)
def test_the_listing_and_the_start_line_agree_on_whether_a_model_is_native(
    tmp_path, empty_cache, kind, model_type, layers
):
    (tmp_path / "model").mkdir()
    folder = write_model(tmp_path / "model", kind, 4)
    edit_json(folder / "config.json", model_type=model_type, pad_token_id=None)
    model, _ = load(folder)
    assert describe_model(model) == f"{folder} on {model.backend}, {layers}, lookup"
    remember_use(str(folder))
    listing = list_models()
    assert [entry["native"] for entry in listing["stored"] if entry["name"] == str(folder)] == [layers == "native"]
    is_native = {entry["name"]: entry["native"] for entry in listing["models"]}
    assert (is_native["smollm3-3b"], is_native["kimi-k2.5"]) == (True, False)
