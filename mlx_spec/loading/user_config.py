"""Reads the user's config file, which docs/models.md describes."""

import json
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from mlx_spec.errors import MlxSpecError
from mlx_spec.loading.options import AUTO, LoadOptions, name_or_none
from mlx_spec.user_input import read_text, user_path
from mlx_spec.zoo.cards import canonical_name, default_card
from mlx_spec.zoo.hub import Source

FORMAT_VERSION = 1
TEXT = "text in quotes, and not empty"


class _ModelSettings(BaseModel, extra="forbid", strict=True):
    """One table under `models`. Here and in `_UserConfig`, a field's description completes the words "must be"."""

    drafter: str | None = Field(default=None, min_length=1, description=TEXT)
    weaver: str | None = Field(default=None, min_length=1, description=TEXT)
    bits: Literal[4, 8] | None = Field(default=None, description="4 or 8, without quotes")


class _UserConfig(BaseModel, extra="forbid", strict=True):
    format_version: int = Field(default=FORMAT_VERSION, description="a number without quotes")
    model: str | None = Field(default=None, min_length=1, description=TEXT)
    history: bool = Field(default=True, description="true or false")
    learn: bool = Field(default=False, description="true or false")
    models: dict[str, _ModelSettings] = Field(default={}, description="a table")


def config_path() -> Path:
    return user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "mlx-spec" / "config.toml"


def default_model_name() -> str:
    """Return the model that is loaded if none is named: the user's choice, or else the best for this machine."""
    model = _read_config().model
    return default_card().name if model is None else _existing(_located(model))


def keeps_history() -> bool:
    """Return whether chats and the messages that were typed in them are kept on disk."""
    return _read_config().history


def configured_models() -> list[str]:
    """Return the zoo names, hub ids or absolute paths of the models that the file names."""
    config = _read_config()
    return [canonical_name(_located(name)) for name in (config.model, *config.models) if name]


def configured_drafters() -> dict[str, list[str]]:
    """Return the hub ids or the paths of the drafter and the Weaver that the file gives each model."""
    drafters = {}
    for name, table in _read_config().models.items():
        values = [_located(value) for value in (table.drafter, table.weaver) if value]
        drafters[canonical_name(_located(name))] = [Source.parse(value).origin for value in values]
    return drafters


def with_user_defaults(options: LoadOptions) -> LoadOptions:
    """Return `options` with the config file's values for all that they leave open."""
    name = default_model_name() if options.name is None else options.name
    config = _read_config()
    tables = {canonical_name(_located(key)): table for key, table in config.models.items()}
    table = tables.get(canonical_name(name), _ModelSettings())
    options = replace(options, name=name, bits=table.bits if options.bits is None else options.bits)
    if options.learn is None:
        options = replace(options, learn=config.learn)
    if options.drafter != AUTO or not options.uses_configured_drafter:
        return options
    # A configured Weaver suits only the configured drafter, so it is not added to a drafter that the caller has named.
    if table.weaver and options.weaver == AUTO:
        options = replace(options, weaver=_drafter_name(table.weaver))
    return replace(options, drafter=_drafter_name(table.drafter)) if table.drafter else options


def config_lines(model: str, settings: dict[str, str | int]) -> str:
    """Return the lines for the config file that give `model` these settings."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return "\n".join([f"[models.{json.dumps(canonical_name(model), ensure_ascii=False)}]", *lines])


def _read_config() -> _UserConfig:
    path = config_path()
    try:
        content = tomllib.loads(read_text(path, "the config")) if os.path.exists(path) else {}
        if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise _config_error(f"This mlx-spec reads only format_version {FORMAT_VERSION}. Upgrade it")
        return _UserConfig.model_validate(content)
    except tomllib.TOMLDecodeError as error:
        raise _config_error(f"It is not valid TOML: {error}. Put straight double quotes around each name") from error
    except ValidationError as error:
        raise _config_error(_describe_mistake(error)) from error


def _describe_mistake(error: ValidationError) -> str:
    first = error.errors()[0]
    *tables, key = first["loc"]
    if tables == ["models"] or (tables and isinstance(first["input"], dict)):  # A dot in the name has split the table.
        return 'Start the settings of a model with its name in quotes, as in [models."qwen3.5-9b"]'
    place = f' under [models."{tables[1]}"]' if tables else ""
    fields = _ModelSettings.model_fields if tables else _UserConfig.model_fields
    if key in fields:
        return f"{key}{place} must be {fields[str(key)].description}"
    remedy = "Put it above all tables" if key in ("model", "history", "learn") else f"Use {', '.join(fields)}"
    return f"There is no setting {key!r}{place}. {remedy}"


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
