"""Gives a loaded target its drafter: the one that the user named, or the first of its cards' that works."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.drafters import (
    DRAFTER_FILES,
    WEAVER_FILES,
    TargetShape,
    own_weaver,
    read_drafter,
    read_weaver,
)
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.speculator import Speculator
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.targets.decoder import Decoder
from mlx_spec.zoo.cards import Card, Pairing
from mlx_spec.zoo.hub import Source, fetch

logger = logging.getLogger(__name__)

AUTO = "auto"
DRAFTER_BITS = 4


def with_drafters(
    model: Model,
    tokenizer: Any,
    cards: list[Card],
    drafter: str | None,
    weaver: str | None,
    lookup: bool,
    precise: bool,
) -> Model:
    target = model.target
    weaver_is_named = weaver not in (AUTO, None)
    if not isinstance(target, Decoder):
        if drafter not in (AUTO, None) or weaver_is_named:
            raise MlxSpecError(f"{model.name} can only decode plainly, so it cannot use a drafter. Leave that out.")
        return model

    bits = None if precise else DRAFTER_BITS
    choices = [pairing for card in cards for pairing in card.pairings] if drafter == AUTO else []
    if drafter not in (AUTO, None):
        model = _load_pairing(model, target, Pairing(str(drafter), Source(str(drafter)), None, 0, 0), weaver, bits)
    elif weaver_is_named:
        if not choices:
            raise MlxSpecError("A Weaver needs the drafter that it was trained on. Name that drafter too.")
        model = _load_pairing(model, target, choices[0], weaver, bits)
    elif choices:
        model = _load_pairing(model, target, choices[0], weaver, bits)
    if lookup:
        model = replace(model, speculator=replace(model.speculator or Speculator(target.backend), lookup=True))
    return model


def _load_pairing(model: Model, target: Decoder, pairing: Pairing, weaver: str | None, bits: int | None) -> Model:
    shape, backend = (
        TargetShape(target.hidden_size, target.vocab_size, len(target.layers)),
        target.backend.for_drafter(),
    )
    folder = fetch(pairing.drafter, DRAFTER_FILES, kept=(bits or 16) / 16)
    weaver_path: Path | None
    source = pairing.weaver if weaver == AUTO else None if weaver is None else Source(weaver)
    if source is not None:
        weaver_path, weaver_name = fetch(source, WEAVER_FILES), str(source)
    else:
        weaver_path, weaver_name = own_weaver(folder) if weaver == AUTO else None, pairing.name
    with engine_stream():
        tables = target.embedding, target.head
        dflash = DFlash(read_drafter(folder, shape, bits), backend, *tables)
        rescorer = None if weaver_path is None else Weaver(read_weaver(weaver_path, shape, bits), backend, *tables)
        mx.clear_cache()
    speculator = Speculator(backend, dflash, rescorer)
    return replace(model, speculator=speculator, drafter=pairing.name, weaver=weaver_name if rescorer else None)
