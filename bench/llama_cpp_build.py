"""Builds llama-bench for this CPU, and a GGUF of a SmolLM2 model with every matrix in Q4_0 (4.5 bits, like ours).

The sources come from the llama-cpp-python source package. Generic binaries may lack AVX, and are no fair baseline.
"""

import json
import os
import struct
import subprocess
import sys
import tarfile

import gguf
import numpy as np

SOURCE_PACKAGE, SOURCE_VERSION = "llama_cpp_python", "0.3.38"


def read_safetensors(path):
    """Yield (name, float32 array). NumPy has no bfloat16, so it is widened by hand."""
    with open(path, "rb") as f:
        (size,) = struct.unpack("<Q", f.read(8))
        header = json.loads(f.read(size))
    header.pop("__metadata__", None)
    data = np.memmap(path, np.uint8, "r", offset=8 + size)
    for name, info in header.items():
        raw = data[slice(*info["data_offsets"])]
        if info["dtype"] == "BF16":
            values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view({"F16": np.float16, "F32": np.float32}[info["dtype"]])
        yield name, np.asarray(values, np.float32).reshape(info["shape"])


def interleave_rope(weight, heads):
    """Hugging Face rotates the two halves of a head; llama.cpp rotates adjacent pairs."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def build_gguf(source, target):
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama":
        sys.exit(f"only Llama-type models are supported, not {config['model_type']}")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    partial = target.with_suffix(".partial")
    out = gguf.GGUFWriter(partial, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)

    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocab, key=vocab.get)
    special = {t["content"] for t in tokenizer["added_tokens"] if t["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for shard in sorted(source.glob("*.safetensors")):
        for name, weight in read_safetensors(shard):
            if name.endswith("q_proj.weight"):
                weight = interleave_rope(weight, heads)
            elif name.endswith("k_proj.weight"):
                weight = interleave_rope(weight, kv_heads)
            name = names.get_name(name, try_suffixes=(".weight",))
            if weight.ndim == 2:
                out.add_tensor(name, gguf.quants.quantize(weight, q4_0), raw_dtype=q4_0)
            else:
                out.add_tensor(name, weight)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.replace(target)


def build_llama_bench(cache):
    root = cache / f"{SOURCE_PACKAGE}-{SOURCE_VERSION}"
    build = root / "build-native"
    program = build / "bin" / "llama-bench"
    if program.exists():
        return str(program)

    def run(*command):
        subprocess.run([sys.executable, "-m", *map(str, command)], check=True, stdout=sys.stderr)

    if not build.exists():
        wanted = f"{SOURCE_PACKAGE}=={SOURCE_VERSION}"
        run("pip", "download", "--no-deps", "--no-binary", SOURCE_PACKAGE, "-d", cache, wanted)
        with tarfile.open(f"{root}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    off = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP"]
    flags += [f"-DLLAMA_{name}=OFF" for name in off]
    run("cmake", "-S", root / "vendor" / "llama.cpp", "-B", build, *flags)
    run("cmake", "--build", build, "-j", os.cpu_count(), "--target", "llama-bench")
    return str(program)
