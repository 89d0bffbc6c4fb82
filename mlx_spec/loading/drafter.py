"""Gives a loaded target its drafter: the one that the user named, or the first on its card that works."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.checkpoints import drafters as checkpoints
from mlx_spec.checkpoints.mtp import has_mtp, is_mtp_tensor, read_mtp
from mlx_spec.checkpoints.target import read_tokenizer
from mlx_spec.checkpoints.vocabulary import read_vocabulary
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.draft_vocabulary import DraftVocabulary
from mlx_spec.drafters.proposal import Speculator
from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.probe import probe, probe_prompts, remembered, verdict_path
from mlx_spec.model import Model, open_model
from mlx_spec.zoo.cards import Card, Pairing, all_cards
from mlx_spec.zoo.hub import MODEL_FILES, Source, fetch, peek_config, shards_with
from mlx_spec.zoo.retired import retired_pair_of
from mlx_spec.zoo.targets import locate_target

logger = logging.getLogger(__name__)

AUTO = "auto"
DRAFTER_BITS = 4


class _Files(NamedTuple):
    drafter: Path
    weaver: Path | None = None
    weaver_name: str | None = None


@dataclass(frozen=True)
class DrafterOptions:
    """The arguments of `load` that concern drafting."""

    drafter: str | None
    weaver: str | None
    lookup: bool
    precise: bool
    template_variables: dict[str, Any] | None = None  # of the replies to come, if they are known

    def apply(self, model: Model, tokenizer: Any, cards: list[Card]) -> Model:
        target = model.target
        drafter_is_named, weaver_is_named = (name not in (AUTO, None) for name in (self.drafter, self.weaver))
        if not isinstance(target, TreeTarget):
            if drafter_is_named or weaver_is_named:
                raise MlxSpecError(f"{model.name} can only decode plainly, so it cannot use a drafter. Leave that out.")
            return model
        pairings = [pairing for card in cards for pairing in card.pairings] if self.drafter == AUTO else []
        if self.drafter == AUTO and has_mtp(model.folder, target.hidden_size) and not weaver_is_named:
            pairings.append(Pairing("its own MTP head", Source(str(model.folder))))
        if drafter_is_named:
            pairings = [Pairing(str(self.drafter), Source.parse(str(self.drafter)))]
        elif pairings and weaver_is_named and (retired := retired_pair_of(Path(str(self.weaver)).expanduser())):
            pairings = [Pairing(retired, Source(retired))]
        if not (drafter_is_named or weaver_is_named):
            model = self._first_that_works(model, target, tokenizer, pairings)
        elif pairings:
            model = self._load(model, target, tokenizer, pairings[0], self._fetch(pairings[0], target))
        else:
            raise MlxSpecError("A Weaver needs the drafter that it was trained on. Name that drafter too.")
        if self.lookup:
            model = replace(model, speculator=replace(model.speculator or Speculator(target.backend), lookup=True))
        return model

    def _first_that_works(self, model: Model, target: TreeTarget, tokenizer: Any, pairings: list[Pairing]) -> Model:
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

    def _proven(self, model: Model, target: TreeTarget, tokenizer: Any, pairing: Pairing) -> Model:
        files = self._fetch(pairing, target)
        if target.backend.tree_size == 1:  # it drafts only when told to, and a probe would take minutes
            return self._load(model, target, tokenizer, pairing, files)
        loaded = None
        best = 0.0
        for prompt in probe_prompts(tokenizer, self.template_variables):
            verdict = verdict_path(model, filter(None, (files.drafter, files.weaver)), prompt)
            acceptance = remembered(verdict)
            if acceptance is None:
                loaded = loaded or self._load(model, target, tokenizer, pairing, files)
                acceptance = probe(loaded, tokenizer, prompt, verdict)
            if acceptance >= pairing.least_tokens_per_pass:
                return loaded or self._load(model, target, tokenizer, pairing, files)
            best = max(best, acceptance)
        raise MlxSpecError(f"It gave only {best:.1f} tokens per pass with this model.")

    def _fetch(self, pairing: Pairing, target: TreeTarget) -> _Files:
        kept, source = 1 if self.precise else DRAFTER_BITS / 16, pairing.drafter
        if source.location.lower() in all_cards():
            return _Files(locate_target(source.location, None, None, False).folder)
        patterns: tuple[str, ...] = checkpoints.DRAFTER_FILES
        if checkpoints.is_language_model(config := peek_config(source)):
            is_same_size = config.get("text_config", config).get("hidden_size") == target.hidden_size
            shards = shards_with(source, is_mtp_tensor) if is_same_size else ()
            patterns = ("config.json", *shards) if shards else MODEL_FILES
        folder = fetch(source, patterns, kept, inner=checkpoints.BUNDLE_FOLDER)
        if self.weaver is None:
            return _Files(folder)
        if (weaver := pairing.weaver if self.weaver == AUTO else Source.parse(self.weaver)) is not None:
            return _Files(folder, fetch(weaver, checkpoints.WEAVER_FILES, kept, checkpoints.BUNDLE_FOLDER), str(weaver))
        return _Files(folder, folder, pairing.name) if checkpoints.has_weaver(folder) else _Files(folder)

    def _load(self, model: Model, target: TreeTarget, tokenizer: Any, pairing: Pairing, files: _Files) -> Model:
        shape = checkpoints.TargetShape.of(target)
        bits, backend = None if self.precise else DRAFTER_BITS, target.backend.for_drafter()
        with engine_stream():
            if not checkpoints.is_language_model(peek_config(Source(str(files.drafter)))):
                parts = backend, target.embedding, target.head
                dflash = DFlash(checkpoints.read_drafter(files.drafter, shape, bits), *parts)
                weaver = Weaver(checkpoints.read_weaver(files.weaver, shape, bits), *parts) if files.weaver else None
                tokens = read_vocabulary([files.weaver, files.drafter], shape.vocab_size)
                shortlist = DraftVocabulary(tokens, target.head, backend, bits) if tokens else None
                speculator = Speculator(backend, dflash, weaver, shortlist)
            elif files.weaver is not None or self.weaver not in (AUTO, None):
                raise MlxSpecError(f"A Weaver needs a DFlash, and {pairing.name} is a language model. Leave it out.")
            elif has_mtp(files.drafter, target.hidden_size):
                speculator = Speculator(backend, stepper=read_mtp(files.drafter, target, backend, bits))
            else:
                speculator = Speculator(
                    backend, stepper=self._small_model(model, tokenizer, pairing.name, files.drafter)
                )
            mx.clear_cache()
        model = replace(model, drafter_path=files.drafter, weaver_path=files.weaver)
        return replace(model, speculator=speculator, drafter=pairing.name, weaver=files.weaver_name)

    def _small_model(self, model: Model, tokenizer: Any, name: str, folder: Path) -> SmallModelDrafter:
        small, config = open_model(name, folder, model.backend, self.precise)
        ours, theirs = tokenizer.get_vocab(), read_tokenizer(folder, config, {"trust_remote_code": False}).get_vocab()
        if sum(theirs.get(piece) == token for piece, token in ours.items()) < 0.98 * len(ours):
            raise MlxSpecError(f"{name} has another tokenizer than {model.name}. Use a small model of the same family.")
        return model.drafted_by(small)
