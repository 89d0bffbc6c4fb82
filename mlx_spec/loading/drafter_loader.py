"""Downloads a drafter's files, tells which kind of drafter they hold, and builds it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.drafters import BUNDLE_FOLDER, DRAFTER_FILES, WEAVER_FILES, has_weaver
from mlx_spec.engine.protocols import Drafter, TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.drafter_kinds import DRAFTER_BITS, DrafterInputs, DrafterKind, recognize
from mlx_spec.loading.options import AUTO, DrafterOptions
from mlx_spec.model import Model
from mlx_spec.zoo.cards import Pairing, all_cards
from mlx_spec.zoo.hub import Source, fetch, fetch_json
from mlx_spec.zoo.targets import locate_target

STORED_BITS = 16  # Published drafters are in bfloat16.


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
            return DrafterFiles(folder, self._download(weaver, WEAVER_FILES), str(weaver))
        if has_weaver(folder):
            return DrafterFiles(folder, folder, pairing.name)
        return DrafterFiles(folder)

    def _file_patterns(self, source: Source) -> tuple[str, ...]:
        """Return the files to download. A drafter of an unknown kind is refused before any weights are."""
        config = fetch_json(source)
        if not config:  # `fetch` then finds an uzu bundle or a copy on disk, or explains why it cannot.
            return DRAFTER_FILES
        return self._kind(config, source).files(source)

    def _download(self, source: Source, patterns: tuple[str, ...]) -> Path:
        memory_fraction = 1 if self.options.precise else DRAFTER_BITS / STORED_BITS
        source = replace(source, is_update=self.options.is_update)
        return fetch(source, patterns, memory_fraction, subfolder=BUNDLE_FOLDER)

    def load(self, pairing: Pairing, files: DrafterFiles) -> Model:
        """Return the model with the drafter in `files`."""
        with engine_stream(gives_way=True):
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
        folder = files.drafter
        if not (folder / "config.json").is_file():
            raise MlxSpecError(
                f"{folder} has no config.json, so it is not a drafter. Give a drafter's folder or hub id."
            )
        source = Source(str(folder))
        kind = self._kind(fetch_json(source), source)
        if not kind.takes_weaver and (files.weaver is not None or self.options.names_weaver):
            raise MlxSpecError(f"A Weaver needs a DFlash, and {name} is another kind of drafter. Leave it out.")
        precise = self.options.precise
        return kind.build(DrafterInputs(name, folder, files.weaver, precise, self.model, self.target, self.tokenizer))

    def _kind(self, config: dict[str, Any], source: Source) -> DrafterKind:
        kind = recognize(config, source, self.target)
        if kind is None and not source.path:  # The config beside an uzu bundle is that of uzu's own target.
            bundle = replace(source, path=BUNDLE_FOLDER)
            kind = recognize(fetch_json(bundle), bundle, self.target)
        if kind is None:
            raise MlxSpecError(
                f"The config.json of {source} describes no kind of drafter that mlx-spec reads. Give a DFlash, a "
                "DSpark, an EAGLE-3, an assistant, an MTP head or a small language model."
            )
        return kind
