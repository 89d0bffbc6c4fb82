"""Scripts that measure mlx-spec. Run each from the repository's root, as `python -m bench.NAME`.

    streams         The gain on unfamiliar prompts, after some replies of their kind
    acceptance      The tokens per pass of a drafter and its Weaver
    verify_cost     The time to draft and to verify a tree of each size
    families        Our own layers against mlx-lm's, and the memory of Qwen4's n-gram table
    edit            The speedup on an edit of a file
    keystrokes      The tokens that are prefilled for each keystroke in an editor
    images          The first token after a picture beside two other engines, and the speedup in describing it
    features        What a cached history, a JSON schema, Markdown and other features cost
    long_context    The time and the memory of `kv_budget`, `kv_bits` and the prefix cache on disk
    kv_quality      What a limited KV cache costs in quality
    serving         The server's throughput, and its memory under a mix of good and bad requests
    switching       A server's replies, memory and pauses while it loads and unloads models
    limits          What it costs to refuse an input that is too large
    llama_cpp       The speed beside llama.cpp
    peers           The drafts and tokens per pass beside two other engines for DFlash
    cpu_9b          Rounds of Qwen3.5-9B on the CPU
    cpu_kernels     How close the CPU kernels come to the machine's limits
    cpu_spills      The register spills in the CPU kernels
    metal_counts    The bytes and dispatches of Qwen3.5-9B, or of another `--model`, on a simulated GPU
    draft_bytes     The bytes that each kind of drafter reads, beside those of its target's pass
    mac_projection  The time of a round on each Apple chip, projected from those counts
    metal_sources   Every Metal source that Qwen3.5-9B compiles
    check_pairing   Whether a zoo model's drafter works on the real weights
    random_drafter  A useless drafter
    sql_prompts     Prompts from a narrow domain

A script's docstring has its method and its results, unless those are in docs/benchmarks.md. Where it names no other
model, they are of smollm2-360m at 4 bits. The machines are virtual AMD EPYCs with two idle cores: a Zen 4 with the
`avx512` build, and a Zen 3 and a Zen 2 with the `avx2` build. Compare only figures that were measured side by side.
"""

# On Linux, mlx_spec gives MLX a fast BLAS only if it is imported before MLX. This line ensures that for every script.
import mlx_spec  # noqa: F401
