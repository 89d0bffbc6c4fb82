"""The fixtures of the models that can see, and images in the forms that clients send."""

import base64
import io
import json
from functools import cache

from mlx_spec import load
from tests.support.models import FIXTURES

QWEN = "vision_qwen3_5"
GEMMA = "vision_gemma4"
PICTURE = FIXTURES / QWEN / "images/a.png"
OTHER_PICTURE = FIXTURES / QWEN / "images/c.png"  # It has the same size.


@cache
def cases(name, model=None):
    """Return the cases of a fixture by name, with absolute paths in their messages."""

    def with_whole_path(value):
        return {**value, "path": FIXTURES / name / value["path"]} if "path" in value else value

    content = json.loads((FIXTURES / name / "expected.json").read_text(), object_hook=with_whole_path)
    return (content if model is None else content["models"][model])["cases"]


@cache
def seeing(name=QWEN, backend="auto"):
    return load(FIXTURES / name, drafter=None, backend=backend, precise=True)


def question(text="What is this?", **image):
    """Return a user's message with an image, which is `PICTURE` by default."""
    parts = [{"type": "image", **(image or {"path": PICTURE})}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def encoded(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
