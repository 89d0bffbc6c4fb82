"""A tiny Qwen3.5 under its real chat template, whose weights make it recite a thought and an answer.

Each line of the script is one token, and the head maps each token to the next. So no flag or processor is needed to
steer it, and it can stand in for the real model behind any command.
"""

import itertools
import json
import shutil

import mlx.core as mx
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from mlx_spec.zoo.convert import convert_once
from tests.support.arrays import normal
from tests.support.models import EOS, FIXTURES, HYBRID

THOUGHT = ["Thinking Process:\n", "1. Analyze the request.\n", "2. Write it down.\n"]
ANSWER = [f"x{number} = {7 * number}\n" for number in range(300)]  # longer than mlx-lm's default limit, 256 tokens
END = "<|im_end|>"
SPECIAL = ["<|endoftext|>", "<|im_start|>", END]
TAGS = ["<think>", "</think>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)


def _piece(text):
    """Return text as a byte-level vocabulary spells it."""
    return "".join(part for part, _ in BYTES.pre_tokenize_str(text))


def _write_tokenizer(folder, lines):
    """Write a tokenizer with a token for each ASCII character, for a blank line and for each of `lines`.

    Returns:
        Its vocabulary.
    """
    pieces = [_piece(text) for text in (*map(chr, range(128)), "\n\n", *lines)]
    fillers = [f"unused{number}" for number in range(len(pieces), EOS + 1 - len(TAGS) - len(SPECIAL))]
    vocabulary = {piece: token for token, piece in enumerate([*pieces, *fillers, *TAGS, *SPECIAL])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(_piece("\n"), _piece("\n"))]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer", "eos_token": END}))
    shutil.copy(FIXTURES / "templates/qwen3.5.jinja", folder / "chat_template.jinja")
    return vocabulary


def _weights(successors):
    """Return weights under which each token in `successors` is followed by its successor.

    The layers add little to the embeddings, and so does the MTP head, which therefore drafts the script too.
    """
    weights = mx.load(str(HYBRID / "model.safetensors"))
    for name, weight in weights.items():
        if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
            weights[name] = 0.01 * weight
        elif name.endswith(("model.norm.weight", "mtp.norm.weight", "pre_fc_norm_embedding.weight")):
            weights[name] = mx.zeros_like(weight)
    embeddings = normal(*weights["lm_head.weight"].shape)
    head = mx.zeros_like(embeddings)
    for token, successor in successors.items():
        head[successor] += embeddings[token]
    weights["model.language_model.embed_tokens.weight"] = embeddings
    weights["lm_head.weight"] = head
    weights["mtp.fc.weight"] = mx.eye(*weights["mtp.fc.weight"].shape)
    return {name: weight.astype(mx.bfloat16) for name, weight in weights.items()}


def write_reciter(parent, answer=ANSWER, loops=False):
    """Write the model in 4 bits, as MLX users have it, and return its folder. With `loops`, its answer never ends."""
    original = parent / "original"
    original.mkdir()
    vocabulary = _write_tokenizer(original, [*THOUGHT, *answer])
    # The template ends a prompt with "<think>\n" to open a thought, and with "</think>\n\n" to skip it.
    after_answer = answer[0] if loops else END
    script = ["\n", *THOUGHT, "</think>", "\n\n", *answer, after_answer]
    successors = dict(itertools.pairwise(vocabulary[_piece(text)] for text in script))
    mx.save_safetensors(str(original / "model.safetensors"), _weights(successors))
    shutil.copy(HYBRID / "config.json", original)

    folder = convert_once(original, parent / "reciter", 4, trust_remote_code=False, origin=str(original))
    weights = mx.load(str(folder / "model.safetensors"))
    for name, array in mx.load(str(folder / "mtp.safetensors")).items():
        weights[f"language_model.{name}"] = array
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "mtp.safetensors").unlink()
    return folder
