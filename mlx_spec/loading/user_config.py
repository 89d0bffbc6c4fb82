"""Reads the user's config file, which docs/models.md describes."""

import json
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_spec.errors import MlxSpecError
from mlx_spec.loading.options import AUTO, LoadOptions, name_or_none
from mlx_spec.user_input import read_text, user_path
from mlx_spec.zoo.cards import canonical_name, default_card
from mlx_spec.zoo.hub import Source

FORMAT_VERSION = 1
FILE_KEYS = {"format_version": int, "model": str, "history": bool, "models": dict}
MODEL_KEYS = {"drafter": str, "weaver": str, "bits": int}
TYPE_NAMES = {
    str: "text in quotes, and not empty",
    int: "a number without quotes",
    dict: "a table",
    bool: "true or false",
}


def config_path() -> Path:
    return user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "mlx-spec" / "config.toml"


def default_model_name() -> str:
    """Return the model that is loaded if none is named: the user's choice, or else the best for this machine."""
    return _default_model_name(_read_config())


def keeps_history() -> bool:
    """Return whether chats and the messages that were typed in them are kept on disk."""
    return _read_config().get("history", True)


def configured_drafters() -> dict[str, list[str]]:
    """Return the hub ids or the paths of the drafter and the Weaver that the file gives each model."""
    drafters = {}
    for name, table in _read_config().get("models", {}).items():
        values = [_located(table[key]) for key in ("drafter", "weaver") if key in table]
        drafters[canonical_name(_located(name))] = [Source.parse(value).origin for value in values]
    return drafters


def with_user_defaults(options: LoadOptions) -> LoadOptions:
    """Return `options` with the config file's values for the model, the drafter and the bits that they leave open."""
    config = _read_config()
    name = _default_model_name(config) if options.name is None else options.name
    tables = {canonical_name(_located(key)): table for key, table in config.get("models", {}).items()}
    table = tables.get(canonical_name(name), {})
    options = replace(options, name=name, bits=table.get("bits") if options.bits is None else options.bits)
    if options.drafter != AUTO or not options.uses_configured_drafter:
        return options
    # A configured Weaver suits only the configured drafter, so it is not added to a drafter that the caller has named.
    open_keys = ["drafter", "weaver"] if options.weaver == AUTO else ["drafter"]
    chosen: dict[str, Any] = {key: _drafter_name(table[key]) for key in open_keys if key in table}
    return replace(options, **chosen)


def config_lines(model: str, settings: dict[str, str | int]) -> str:
    """Return the lines for the config file that give `model` these settings."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return "\n".join([f"[models.{json.dumps(canonical_name(model), ensure_ascii=False)}]", *lines])


def _read_config() -> dict[str, Any]:
    path = config_path()
    if not os.path.exists(path):
        return {}
    try:
        content = tomllib.loads(read_text(path, "the config"))
    except tomllib.TOMLDecodeError as error:
        raise _config_error(f"It is not valid TOML: {error}. Put straight double quotes around each name") from error
    if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise _config_error(f"This mlx-spec reads only format_version {FORMAT_VERSION}. Upgrade it")
    _check_table(content, FILE_KEYS, "")
    for name, table in content.get("models", {}).items():
        if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
            raise _config_error('Start the settings of a model with its name in quotes, as in [models."qwen3.5-9b"]')
        _check_table(table, MODEL_KEYS, f' under [models."{name}"]')
        if table.get("bits", 4) not in (4, 8):
            raise _config_error(f'bits under [models."{name}"] must be 4 or 8')
    return content


def _check_table(table: dict[str, Any], types: dict[str, type], place: str) -> None:
    for key, value in table.items():
        if key not in types:
            remedy = "Put it above all tables" if key in ("model", "history") else f"Use {', '.join(types)}"
            raise _config_error(f"There is no setting {key!r}{place}. {remedy}")
        if type(value) is not types[key] or value == "":
            raise _config_error(f"{key}{place} must be {TYPE_NAMES[types[key]]}")


def _default_model_name(config: dict[str, Any]) -> str:
    return _existing(_located(config["model"])) if "model" in config else default_card().name


def _drafter_name(value: str) -> str | None:
    return name_or_none(_existing(_located(value)))


def _located(value: str) -> str:
    """Return a value as `load` takes it. A path that starts with a dot is relative to the config file."""
    return os.path.normpath(config_path().parent / value) if value.startswith(".") else value


def _existing(value: str) -> str:
    if value.startswith(("/", "~")) and Source(value).local is None:
        raise _config_error(f"It names {value}, which does not exist. Correct or remove that line")
    return value


def _config_error(problem: str) -> MlxSpecError:
    return MlxSpecError(f"{config_path()}: {problem}.")
