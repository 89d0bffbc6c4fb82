"""What a block drafter may have beside its layers: tables of its own, DFlash 2's selector, and DSpark's heads."""

from dataclasses import replace

import mlx.core as mx

from mlx_spec.checkpoints.tensors import Tensors
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig
from mlx_spec.drafters.path_heads import MarkovWeights, SelectorWeights
from mlx_spec.kernels.matrix import Matrix

MARKOV = "markov_head.markov_w1.weight"


def with_heads(checkpoint: DFlashCheckpoint, tensors: Tensors) -> DFlashCheckpoint:
    config = checkpoint.config
    hidden, vocab_size = config.hidden_size, config.vocab_size
    columns, head_ids, embedding = config.draft_vocab_size, None, None
    if columns:  # the speculators layout, whose embedding is a copy of the target's
        for unused in ("embed_tokens.", "verifier_", "t2d"):
            tensors.discard(unused)
    elif MARKOV in tensors:  # DeepSeek's own
        columns = vocab_size
        config = replace(config, markov_rank=tensors.shape(MARKOV)[1], first_row=0)
        embedding = tensors.matrix("embed_tokens", vocab_size, hidden) if "embed_tokens.weight" in tensors else None
    if 0 < columns < vocab_size or "d2t" in tensors:
        head_ids = (mx.arange(columns) + tensors.take("d2t", columns)).astype(mx.int32)  # it holds offsets
        if not bool(mx.all((head_ids >= 0) & (head_ids < vocab_size))):
            raise tensors.refusal("has a d2t that leads outside the vocabulary")
    has_head = columns and (columns < vocab_size or "lm_head.weight" in tensors)
    return checkpoint._replace(
        config=replace(config, draft_vocab_size=columns if has_head else 0),
        head=tensors.matrix("lm_head", columns, hidden) if has_head else None,
        head_ids=head_ids,
        embedding=embedding,
        selector=_read_selector(config, tensors) if config.selector_rank else None,
        markov=_read_markov(config, columns or vocab_size, tensors) if config.markov_rank else None,
    )


def _read_selector(config: DFlashConfig, tensors: Tensors) -> SelectorWeights:
    def codebook(side: str) -> Matrix:
        name = f"candidate_selector.{side}_codebook"
        return Matrix(tensors.take(name if name in tensors else f"{name}.weight", config.vocab_size, rank))

    rank = config.selector_rank
    projection = tensors.matrix("candidate_selector.hidden_projection", rank, config.hidden_size)
    return SelectorWeights(codebook("predecessor"), codebook("successor"), projection, config.selector_top_k)


def _read_markov(config: DFlashConfig, columns: int, tensors: Tensors) -> MarkovWeights:
    name, rank, confidence = "confidence_head.proj", config.markov_rank, None
    if f"{name}.weight" in tensors:
        inputs = config.hidden_size + rank * (tensors.shape(f"{name}.weight")[-1] != config.hidden_size)
        confidence = Matrix(tensors.take(f"{name}.weight", 1, inputs), tensors.take(f"{name}.bias", 1))
    previous = Matrix(tensors.take(MARKOV, config.vocab_size, rank))
    return MarkovWeights(previous, tensors.matrix("markov_head.markov_w2", columns, rank), confidence)
