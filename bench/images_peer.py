"""Runs Transformers or mlx-vlm for `bench.images`, in an environment that need not have mlx-spec.

For each path on stdin, it prints the seconds to the first token. Both run in float32, which is their fastest type on a
CPU without bfloat16 instructions.
"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from time import perf_counter

from huggingface_hub import snapshot_download
from PIL import Image

FirstToken = Callable[[Image.Image], object]


def prompt_for(processor: object, question: str) -> str:
    processor.image_processor.do_image_splitting = False
    content = [{"type": "image"}, {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def transformers(folder: str, question: str) -> FirstToken:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompt = prompt_for(processor, question)
    return lambda image: model.generate(**processor(text=prompt, images=[image], return_tensors="pt"), max_new_tokens=1)


def mlx_vlm(folder: str, question: str) -> FirstToken:
    import mlx.core as mx
    from mlx_vlm import load, stream_generate

    model, processor = load(folder)
    model.set_dtype(mx.float32)
    prompt = prompt_for(processor, question)
    return lambda image: next(stream_generate(model, processor, prompt, [image], max_tokens=1))


def main(name: str, repo: str, revision: str, question: str) -> None:
    folder = snapshot_download(repo, revision=revision, ignore_patterns=["onnx/*"])
    with redirect_stdout(sys.stderr):
        first_token = {"transformers": transformers, "mlx-vlm": mlx_vlm}[name](folder, question)
    for line in sys.stdin:
        started = perf_counter()
        first_token(Image.open(line.strip()).convert("RGB"))
        print(perf_counter() - started, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
