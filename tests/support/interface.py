"""Lists what a user's program can depend on. It also runs against a release, to write the fixture."""

import contextlib
import inspect
import io
import json

import typer

import mlx_spec
from mlx_spec.cli.main import app, run


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}: {parameter.name}{default})"


def _python_names(model_folder):
    for name in mlx_spec.__all__:
        yield f"mlx_spec.{name}"
        exported = getattr(mlx_spec, name)
        if inspect.isfunction(exported) and exported.__module__.startswith("mlx_spec"):
            yield from _parameters(name, exported)
    for name, method in inspect.getmembers(mlx_spec.Chat, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            yield from _parameters(f"Chat.{name}", method)
    response = next(mlx_spec.stream_generate(*mlx_spec.load(model_folder), "a"))
    for name, value in (("response", response), ("response.stats", response.stats)):
        yield from (f"{name}.{field}" for field in dir(value) if not field.startswith("_"))


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def _json_fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _json_fields(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path} {key}"
            yield from _json_fields(f"{path} {key}", item)


def _json_output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run([*arguments, "--json"]) == 0
    return _json_fields(f"{arguments[0]} --json:", json.loads(output.getvalue()))


def describe_interface(model_folder):
    """Return one line for each exported name, parameter, field of a response, flag and JSON field."""
    model = ("--model", str(model_folder), "--max-tokens", "4")
    return {
        *_python_names(model_folder),
        *_flags(),
        *_json_output("models"),
        *_json_output("generate", "-p", "Hello", *model),
        *_json_output("bench", "--limit", "1", "--no-mlx-lm", *model),
    }
