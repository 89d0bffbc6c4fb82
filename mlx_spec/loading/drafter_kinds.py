"""The table of the kinds of drafter: how each is recognized, downloaded, built and warmed up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.assistant import read_assistant
from mlx_spec.checkpoints.drafters import DRAFTER_FILES, TargetShape, read_drafter, read_weaver
from mlx_spec.checkpoints.eagle3 import read_eagle3
from mlx_spec.checkpoints.kinds import (
    is_assistant,
    is_block_drafter,
    is_eagle3,
    is_eagle4,
    is_language_model,
    is_standalone_mtp,
)
from mlx_spec.checkpoints.mtp import is_mtp_tensor, may_have_mtp, mtp_files, read_mtp
from mlx_spec.checkpoints.target import read_target_config, read_tokenizer
from mlx_spec.checkpoints.vocabulary import read_vocabulary
from mlx_spec.drafters.assistant import Assistant
from mlx_spec.drafters.autoregressive import AutoregressiveDrafter
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.drafters.draft_vocabulary import choose_vocabulary
from mlx_spec.drafters.eagle3 import Eagle3
from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import Drafter, Target, TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.stream import give_way
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.target import open_model
from mlx_spec.model import Model
from mlx_spec.zoo.hub import MODEL_FILES, Source, shards_with
from mlx_spec.zoo.weight_format import files_in_one_format

DRAFTER_BITS = 4
MIN_SHARED_TOKENS = 0.98  # the share of the target's tokens that a small model's tokenizer must number alike


class DrafterInputs(NamedTuple):
    """What a drafter is built from. `model`, `target` and `tokenizer` are those that it will draft for."""

    name: str
    folder: Path
    weaver: Path | None
    precise: bool
    model: Model
    target: TreeTarget
    tokenizer: TokenizerWrapper

    @property
    def backend(self) -> Backend:
        return self.target.backend.for_drafter()

    @property
    def bits(self) -> int | None:
        """The width to quantize dense matrices to, or None to leave them dense."""
        return None if self.precise else DRAFTER_BITS


@dataclass(frozen=True)
class DrafterKind:
    """One row of the table.

    Attributes:
        drafter_class: The class of what `build` returns.
        matches: Tells from its parsed `config.json` whether a source is of this kind, for a target. It is asked before
            the download, and again about the downloaded folder.
        files: Returns the patterns of the files to download.
        build: Reads the files, and packs the weights for the target's backend.
        warm_up_drafters: Returns a drafter in each of the forms that it can take during a reply.
        warm_up_targets: Returns the language models that a drafter runs, whose passes need kernels too.
        label: What the line that describes a model calls such a drafter. `{}` stands for its name.
        takes_weaver: Whether it can have a Weaver.
        is_listed: Whether `mlx-spec models` lists one that was given by its path.
    """

    drafter_class: type
    matches: Callable[[dict[str, Any], Source, TreeTarget], bool]
    files: Callable[[Source], tuple[str, ...]]
    build: Callable[[DrafterInputs], Drafter]
    warm_up_drafters: Callable[[Any], Sequence[Drafter]] = lambda drafter: [drafter]
    warm_up_targets: Callable[[Any], Sequence[Target]] = lambda drafter: []
    label: str = "drafted by {}"
    takes_weaver: bool = False
    is_listed: bool = False


def _build_block_drafter(inputs: DrafterInputs) -> DFlashDrafter:
    target = inputs.target
    backend = inputs.backend
    shape = TargetShape.of(target)
    # The checkpoints get no variables, so that their unpacked weights are freed at once.
    dflash = DFlash(read_drafter(inputs.folder, shape, inputs.bits), backend, target.embedding, target.head)
    weaver = None
    if inputs.weaver is not None:
        weaver = Weaver(read_weaver(inputs.weaver, shape, inputs.bits), backend, target.embedding, target.head)
    tokens = read_vocabulary([inputs.weaver, inputs.folder], shape.vocab_size)
    vocabulary = None if dflash.has_own_head else choose_vocabulary(tokens, target, inputs.bits)
    return DFlashDrafter(backend, dflash, weaver, vocabulary)


def _with_each_head(drafter: DFlashDrafter) -> list[Drafter]:
    # For text that its draft vocabulary does not suit, a block drafter uses the target's whole LM head.
    return [drafter] if drafter.vocabulary is None else [drafter, replace(drafter, vocabulary=None)]


def _is_mtp_head(config: dict[str, Any], source: Source, target: TreeTarget) -> bool:
    # A model of another size can still draft as a small model. A standalone head cannot, so `read_mtp` refuses it.
    if is_standalone_mtp(config):
        return True
    if not may_have_mtp(config, target.hidden_size):
        return False
    return bool(shards_with(source, is_mtp_tensor) if source.local is None else mtp_files(source.local / source.path))


def _mtp_patterns(source: Source) -> tuple[str, ...]:
    """Return only the shards with the head, if it lies among the tensors of a model that has shards."""
    shards = shards_with(source, is_mtp_tensor)
    return ("config.json", *shards) if shards else MODEL_FILES


def _build_small_model(inputs: DrafterInputs) -> SmallModelDrafter:
    config = read_target_config(inputs.folder)
    target_vocab = inputs.tokenizer.get_vocab()
    give_way()
    small_vocab = read_tokenizer(inputs.folder, config, {"trust_remote_code": False}).get_vocab()
    give_way()
    if len(target_vocab.items() & small_vocab.items()) < MIN_SHARED_TOKENS * len(target_vocab):
        raise MlxSpecError(
            f"{inputs.name} has another tokenizer than {inputs.model.name}. Use a small model of the same family."
        )
    small, _ = open_model(inputs.name, inputs.folder, LoadOptions(backend=inputs.model.backend, precise=inputs.precise))
    return inputs.model.drafted_by(small)


# The first row that matches applies. Most drafters have a `model_type` too, so the small model comes last.
# EAGLE-3 comes first, because it shares the `speculators` layout with DFlash and its base class with the MTP heads.
DRAFTER_KINDS = (
    DrafterKind(
        Eagle3,
        matches=lambda config, source, target: is_eagle3(config),
        files=files_in_one_format,
        build=lambda inputs: read_eagle3(inputs.folder, inputs.target, inputs.backend, inputs.bits),
        label="EAGLE-3",
        is_listed=True,
    ),
    DrafterKind(
        DFlashDrafter,
        matches=lambda config, source, target: is_block_drafter(config),
        files=lambda source: DRAFTER_FILES,
        build=_build_block_drafter,
        warm_up_drafters=_with_each_head,
        label="DFlash",
        takes_weaver=True,
        is_listed=True,
    ),
    DrafterKind(
        Assistant,
        matches=lambda config, source, target: is_assistant(config),
        files=lambda source: ("config.json", "model*.safetensors"),
        build=lambda inputs: read_assistant(inputs.folder, inputs.target, inputs.backend, inputs.bits),
        label="assistant",
    ),
    DrafterKind(
        AutoregressiveDrafter,
        matches=_is_mtp_head,
        files=_mtp_patterns,
        build=lambda inputs: read_mtp(inputs.folder, inputs.target, inputs.backend, inputs.bits),
    ),
    DrafterKind(
        SmallModelDrafter,
        matches=lambda config, source, target: is_language_model(config),
        files=lambda source: MODEL_FILES,
        build=_build_small_model,
        warm_up_targets=lambda drafter: [drafter.model],
    ),
)


def recognize(config: dict[str, Any], source: Source, target: TreeTarget) -> DrafterKind | None:
    """Return the kind of the drafter in `source`, whose parsed `config.json` is `config`, or None if it is of none."""
    if is_eagle4(config):
        raise MlxSpecError(
            f"{source} is an EAGLE-4, whose licence does not allow mlx-spec to implement it. Use another drafter."
        )
    return next((kind for kind in DRAFTER_KINDS if kind.matches(config, source, target)), None)


def kind_of(drafter: Drafter) -> DrafterKind:
    """Return the kind of a drafter that `load` has built."""
    return next(kind for kind in DRAFTER_KINDS if isinstance(drafter, kind.drafter_class))
