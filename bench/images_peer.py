"""Runs Transformers or mlx-vlm for `bench.images`, in an environment that need not have mlx-spec.

For each path on stdin, it prints the seconds to the first token, and the length of the prompt.
Both run in float32, which is their fastest type on a
CPU without bfloat16 instructions.
"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from time import perf_counter

from huggingface_hub import snapshot_download
from PIL import Image

FirstToken = Callable[[Image.Image], int]  # It returns the length of the prompt.


def prompt_for(processor: object, question: str) -> str:
    processor.image_processor.do_image_splitting = False
    content = [{"type": "image"}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    return processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def transformers(folder: str, question: str) -> FirstToken:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompt = prompt_for(processor, question)

    def first_token(image: Image.Image) -> int:
        return (
            model.generate(**processor(text=prompt, images=[image], return_tensors="pt"), max_new_tokens=1).numel() - 1
        )

    return first_token


def mlx_vlm(folder: str, question: str) -> FirstToken:
    with suppress(ImportError):
        import mlx_spec  # noqa: F401 - it replaces the slow BLAS of MLX's Linux wheel, for mlx-vlm too
    import mlx.core as mx
    from mlx_vlm import load, stream_generate

    model, processor = load(folder)
    model.set_dtype(mx.float32)
    prompt = prompt_for(processor, question)
    return lambda image: next(stream_generate(model, processor, prompt, [image], max_tokens=1)).prompt_tokens


def main(name: str, repo: str, revision: str, question: str) -> None:
    folder = snapshot_download(repo, revision=revision, ignore_patterns=["onnx/*"])
    with redirect_stdout(sys.stderr):
        first_token = {"transformers": transformers, "mlx-vlm": mlx_vlm}[name](folder, question)
    print("ready", flush=True)
    for line in sys.stdin:
        started = perf_counter()
        length = first_token(Image.open(line.strip()).convert("RGB"))
        print(perf_counter() - started, length, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
