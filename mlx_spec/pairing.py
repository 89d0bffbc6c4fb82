"""Gives a loaded target its drafter: the one that the user named, or the first on its card that works."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.checkpoints import drafters as checkpoints
from mlx_spec.checkpoints.vocabulary import read_vocabulary
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.shortlist import Shortlist
from mlx_spec.drafters.speculator import Speculator
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.probe import probe, remembered, verdict_path
from mlx_spec.targets.decoder import Decoder
from mlx_spec.zoo.cards import Card, Pairing
from mlx_spec.zoo.convert import files_identity
from mlx_spec.zoo.hub import Source, fetch

logger = logging.getLogger(__name__)

AUTO = "auto"
DRAFTER_BITS = 4


class _Files(NamedTuple):
    drafter: Path
    weaver: Path | None
    weaver_name: str | None


@dataclass(frozen=True)
class Choice:
    """The arguments of `load` that concern drafting."""

    drafter: str | None
    weaver: str | None
    lookup: bool
    precise: bool

    def apply(self, model: Model, tokenizer: Any, cards: list[Card]) -> Model:
        target = model.target
        drafter_is_named, weaver_is_named = (name not in (AUTO, None) for name in (self.drafter, self.weaver))
        if not isinstance(target, Decoder):
            if drafter_is_named or weaver_is_named:
                raise MlxSpecError(f"{model.name} can only decode plainly, so it cannot use a drafter. Leave that out.")
            return model
        pairings = [pairing for card in cards for pairing in card.pairings] if self.drafter == AUTO else []
        if drafter_is_named:
            pairings = [Pairing(str(self.drafter), Source.parse(str(self.drafter)))]
        if not (drafter_is_named or weaver_is_named):
            model = self._first_that_works(model, target, tokenizer, pairings)
        elif pairings:
            model = self._load(model, target, pairings[0], self._fetch(pairings[0]))
        else:
            raise MlxSpecError("A Weaver needs the drafter that it was trained on. Name that drafter too.")
        if self.lookup:
            model = replace(model, speculator=replace(model.speculator or Speculator(target.backend), lookup=True))
        return model

    def _first_that_works(self, model: Model, target: Decoder, tokenizer: Any, pairings: list[Pairing]) -> Model:
        failures = []
        for pairing in pairings:
            try:
                model = self._proven(model, target, tokenizer, pairing)
                break
            except MlxSpecError as error:
                failures.append(f"{pairing.name}: {error}")
        if failures:
            instead = model.drafter or ("lookup alone" if self.lookup else "nothing")
            logger.warning(f"Drafting with {instead}, in place of {' And of '.join(failures)}")
        return model

    def _proven(self, model: Model, target: Decoder, tokenizer: Any, pairing: Pairing) -> Model:
        files = self._fetch(pairing)
        if target.backend.tree_size == 1:  # it drafts only when told to, and a probe would take minutes
            return self._load(model, target, pairing, files)
        verdict = verdict_path(" ".join(files_identity(path) for path in (model.folder, *files[:2]) if path))
        acceptance = remembered(verdict)
        if acceptance is None or acceptance >= pairing.least_tokens_per_pass:
            model = self._load(model, target, pairing, files)
            acceptance = acceptance or probe(model, tokenizer, verdict)
        if acceptance < pairing.least_tokens_per_pass:
            raise MlxSpecError(f"It gave only {acceptance:.1f} tokens per pass with this model.")
        return model

    def _fetch(self, pairing: Pairing) -> _Files:
        kept = 1 if self.precise else DRAFTER_BITS / 16
        folder = fetch(pairing.drafter, checkpoints.DRAFTER_FILES, kept, inner=checkpoints.BUNDLE_FOLDER)
        if self.weaver is None:
            return _Files(folder, None, None)
        source = pairing.weaver if self.weaver == AUTO else Source.parse(self.weaver)
        if source is not None:
            path = fetch(source, checkpoints.WEAVER_FILES, kept, inner=checkpoints.BUNDLE_FOLDER)
            return _Files(folder, path, str(source))
        return _Files(folder, folder, pairing.name) if checkpoints.has_weaver(folder) else _Files(folder, None, None)

    def _load(self, model: Model, target: Decoder, pairing: Pairing, files: _Files) -> Model:
        shape = checkpoints.TargetShape.of(target)
        bits, backend = None if self.precise else DRAFTER_BITS, target.backend.for_drafter()
        with engine_stream():
            parts = backend, target.embedding, target.head
            dflash = DFlash(checkpoints.read_drafter(files.drafter, shape, bits), *parts)
            weaver = Weaver(checkpoints.read_weaver(files.weaver, shape, bits), *parts) if files.weaver else None
            tokens = read_vocabulary([files.weaver, files.drafter], shape.vocab_size)
            shortlist = Shortlist(tokens, target.head, backend, bits) if tokens else None
            mx.clear_cache()
        speculator = Speculator(backend, dflash, weaver, shortlist)
        model = replace(model, drafter_path=files.drafter, weaver_path=files.weaver)
        return replace(model, speculator=speculator, drafter=pairing.name, weaver=files.weaver_name)
