"""Downloads a drafter's files, tells which kind of drafter they hold, and builds it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints import drafters as checkpoints
from mlx_spec.checkpoints.mtp import has_mtp, is_mtp_tensor, read_mtp
from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.checkpoints.vocabulary import read_vocabulary
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.drafters.draft_vocabulary import choose_vocabulary
from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import Drafter, TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.options import AUTO, DrafterOptions, LoadOptions
from mlx_spec.loading.target import open_model
from mlx_spec.model import Model
from mlx_spec.zoo.cards import Pairing, all_cards
from mlx_spec.zoo.hub import MODEL_FILES, Source, fetch, fetch_json, shards_with
from mlx_spec.zoo.targets import locate_target

DRAFTER_BITS = 4
STORED_BITS = 16  # Published drafters are in bfloat16.
MIN_SHARED_TOKENS = 0.98  # the share of the target's tokens that a small model's tokenizer must number alike


class DrafterFiles(NamedTuple):
    """Where a drafter and its Weaver are on disk."""

    drafter: Path
    weaver: Path | None = None
    weaver_name: str | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.drafter] if self.weaver is None else [self.drafter, self.weaver]


@dataclass(frozen=True)
class DrafterLoader:
    """Loads drafters for `model`, whose target is `target`."""

    model: Model
    target: TreeTarget
    tokenizer: TokenizerWrapper
    options: DrafterOptions

    @property
    def _bits(self) -> int | None:
        return None if self.options.precise else DRAFTER_BITS

    def fetch(self, pairing: Pairing) -> DrafterFiles:
        """Download the drafter and its Weaver if they are not on disk, and return where they are."""
        source = pairing.drafter
        if source.location.lower() in all_cards():  # A model of the zoo is to draft.
            return DrafterFiles(locate_target(source.location, None, None, False).folder)
        folder = self._download(source, self._file_patterns(source))
        if self.options.weaver is None:
            return DrafterFiles(folder)
        weaver = pairing.weaver if self.options.weaver == AUTO else Source.parse(self.options.weaver)
        if weaver is not None:
            return DrafterFiles(folder, self._download(weaver, checkpoints.WEAVER_FILES), str(weaver))
        if checkpoints.has_weaver(folder):
            return DrafterFiles(folder, folder, pairing.name)
        return DrafterFiles(folder)

    def _file_patterns(self, source: Source) -> tuple[str, ...]:
        """Return the files to download. Of a language model that has an MTP head for this target, that head will do."""
        config = fetch_json(source)
        if not checkpoints.is_language_model(config):
            return checkpoints.DRAFTER_FILES
        if config.get("text_config", config).get("hidden_size") == self.target.hidden_size:
            shards = shards_with(source, is_mtp_tensor)
            if shards:
                return ("config.json", *shards)
        return MODEL_FILES

    def _download(self, source: Source, patterns: tuple[str, ...]) -> Path:
        memory_fraction = 1 if self.options.precise else DRAFTER_BITS / STORED_BITS
        source = replace(source, is_update=self.options.is_update)
        return fetch(source, patterns, memory_fraction, subfolder=checkpoints.BUNDLE_FOLDER)

    def load(self, pairing: Pairing, files: DrafterFiles) -> Model:
        """Return the model with the drafter in `files`."""
        with engine_stream():
            drafter = self._build(pairing.name, files)
            mx.clear_cache()
        return replace(
            self.model,
            trained_drafter=drafter,
            drafter=pairing.name,
            weaver=files.weaver_name,
            drafter_path=files.drafter,
            weaver_path=files.weaver,
        )

    def _build(self, name: str, files: DrafterFiles) -> Drafter:
        """Tell the kind of drafter from its files, and build it. `_file_patterns` makes the same distinctions."""
        config = fetch_json(Source(str(files.drafter)))
        if not checkpoints.is_language_model(config):
            return self._build_dflash(files)
        if files.weaver is not None or self.options.names_weaver:
            raise MlxSpecError(f"A Weaver needs a DFlash, and {name} is a language model. Leave it out.")
        if has_mtp(files.drafter, self.target.hidden_size):
            return read_mtp(files.drafter, self.target, self.target.backend.for_drafter(), self._bits)
        return self._build_small_model(name, files.drafter)

    def _build_dflash(self, files: DrafterFiles) -> DFlashDrafter:
        target = self.target
        backend = target.backend.for_drafter()
        shape = checkpoints.TargetShape.of(target)
        bits = self._bits
        # The checkpoints get no variables, so that their unpacked weights are freed at once.
        dflash = DFlash(checkpoints.read_drafter(files.drafter, shape, bits), backend, target.embedding, target.head)
        weaver = None
        if files.weaver is not None:
            weaver = Weaver(checkpoints.read_weaver(files.weaver, shape, bits), backend, target.embedding, target.head)
        tokens = read_vocabulary([files.weaver, files.drafter], shape.vocab_size)
        vocabulary = None if dflash.has_own_head else choose_vocabulary(tokens, target, bits)
        return DFlashDrafter(backend, dflash, weaver, vocabulary)

    def _build_small_model(self, name: str, folder: Path) -> SmallModelDrafter:
        small, config = open_model(name, folder, LoadOptions(backend=self.model.backend, precise=self.options.precise))
        target_vocab = self.tokenizer.get_vocab()
        small_vocab = read_tokenizer(folder, config, {"trust_remote_code": False}).get_vocab()
        shared = target_vocab.items() & small_vocab.items()
        if len(shared) < MIN_SHARED_TOKENS * len(target_vocab):
            raise MlxSpecError(
                f"{name} has another tokenizer than {self.model.name}. Use a small model of the same family."
            )
        return self.model.drafted_by(small)
