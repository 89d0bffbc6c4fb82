"""Turns the name that a user gives for a model into its folder, and into the cards that list drafters for it."""

import difflib
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from mlx_spec.checkpoints.target import check_has_tokenizer, read_target_config, stored_quantization
from mlx_spec.checkpoints.tower import is_tower_tensor
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.files import read_safetensors, tensor_names
from mlx_spec.zoo.cards import Card, all_cards, card_named, matching_cards, small_relative
from mlx_spec.zoo.convert import convert_once, converted_folder, copies_of, copy_by_content, is_converted
from mlx_spec.zoo.hub import MODEL_FILES, Source, fetch, find_on_disk
from mlx_spec.zoo.machine import GB, check_fits, stays_on_disk

UNQUANTIZED_BITS = 16
QUANTIZATION_OVERHEAD_BITS = 0.5  # Each group of 64 weights has a 16-bit scale and a 16-bit bias.


class LocatedTarget(NamedTuple):
    """A target whose files are on disk and ready to load."""

    name: str  # its zoo name, hub id or path
    folder: Path
    cards: list[Card]  # the cards whose drafters may suit it


def locate_target(
    name: str, revision: str | None, bits: int | None, trust_remote_code: bool, ranks: int = 1, is_update: bool = False
) -> LocatedTarget:
    """Find a target's files, and download and quantize whatever is missing.

    Args:
        name: A zoo name, a hub id or a folder. A zoo name wins over a folder of the same name, which can be given as
            `./name`.
        revision: A branch, tag or commit on the hub. For a zoo name, the default is the commit on its card.
        bits: The width to quantize an unquantized model to. With None, a zoo model has the width on its card, and any
            other model is used as it is stored.
        trust_remote_code: Whether Python code in the model's folder may be run to quantize it.
        ranks: The number of processes that the model is split over. One share has to fit in this machine's memory.
        is_update: See `Source`.

    Returns:
        The target's name, its folder, and the cards whose drafters may suit it.
    """
    card = all_cards().get(name.lower())
    if card is not None:
        source = Source(card.target.location, revision or card.target.revision, is_update=is_update)
        return _locate_zoo_model(card, source, bits, trust_remote_code, ranks)
    return _locate_folder_or_hub_id(Source(name, revision, is_update=is_update), bits, trust_remote_code, ranks)


def check_requirements(name: str, trust_remote_code: bool) -> None:
    """Refuse a model whose card asks for a package that is missing, or for a permission that has not been given."""
    card = card_named(name)
    if card is None:
        return
    problems = []
    missing = [package for package in card.packages if not any(distributions(name=package))]
    if missing:
        problems.append(
            f"{name} needs {' and '.join(missing)}. Run `pip install {' '.join(missing)}` in mlx-spec's environment, "
            f"or add `--with {','.join(missing)}` to `uv tool install`."
        )
    if card.trust_remote_code and not trust_remote_code:
        problems.append(
            f"{name} runs Python code from its repository. "
            "To allow that, add --trust-remote-code (in Python, trust_remote_code=True)."
        )
    if problems:
        raise MlxSpecError(" ".join(problems))


def _locate_zoo_model(
    card: Card, source: Source, bits: int | None, trust_remote_code: bool, ranks: int
) -> LocatedTarget:
    if card.quantize is None:
        if bits not in (None, 4):
            raise ArgumentError(f"{card.name} is a 4-bit model. For {bits} bits, give the hub id of its original.")
        bits = None  # The download is quantized already.
    elif bits is None:
        bits = card.quantize
    check_fits(card.name, card.memory_gb * GB / ranks)
    folder = _fetch_and_quantize(source, bits, trust_remote_code, ranks)
    return LocatedTarget(card.name, folder, [card])


def _locate_folder_or_hub_id(source: Source, bits: int | None, trust_remote_code: bool, ranks: int) -> LocatedTarget:
    name = source.location
    if source.local is None and "/" not in name:
        raise _unknown_name_error(name)
    if source.local is not None and source.revision is not None:
        raise ArgumentError(f"{name} is a local folder, so it has no revision. Leave that out.")
    folder = _fetch_and_quantize(source, bits, trust_remote_code, ranks)
    check_fits(name, weight_bytes(folder) / ranks)
    return LocatedTarget(name, folder, cards_of(name, folder))


def weight_bytes(folder: Path) -> int:
    """Return the size of the weights in a model's folder that are loaded into memory for text."""
    total = 0
    for file in folder.glob("model*.safetensors"):
        total += file.stat().st_size
        if on_disk := [name for name in tensor_names(file) if stays_on_disk(name) or is_tower_tensor(name)]:
            lazy_arrays = read_safetensors(file)
            total -= sum(lazy_arrays[name].nbytes for name in on_disk)
    return total


def loaded_bytes(folder: Path, cards: list[Card]) -> int:
    """Return about how much memory a model takes with the drafter that is tried first."""
    drafters_gb = [pairing.memory_gb for card in cards for pairing in card.pairings]
    if (small := small_relative(read_target_config(folder))) is not None and is_on_disk(small):
        drafters_gb.append(small.memory_gb)
    return weight_bytes(folder) + int(sum(drafters_gb[:1]) * GB)


def cards_of(name: str, folder: Path) -> list[Card]:
    """Return the cards whose drafters may suit the model that has this name and this folder."""
    if name in all_cards():
        return [all_cards()[name]]
    return matching_cards(name, read_target_config(folder))


def _unknown_name_error(name: str) -> MlxSpecError:
    similar = difflib.get_close_matches(name.lower(), all_cards(), n=1)
    advice = f"Did you mean {similar[0]}?" if similar else "Give a folder, a hub id, or a name from `mlx-spec models`."
    return MlxSpecError(f"There is no model called {name!r}. {advice}")


def _fetch_and_quantize(source: Source, bits: int | None, trust_remote_code: bool, ranks: int) -> Path:
    """Return the folder of the model at this width, or of the model as it is stored if `bits` is None."""
    if bits is None:
        return fetch(source, MODEL_FILES, memory_fraction=1 / ranks)
    # This comes before the download, so that a user may delete the original once it has been quantized.
    if source.is_pinned and is_converted(_pinned_conversion_folder(source, bits)):
        return _pinned_conversion_folder(source, bits)
    if source.local is None and not source.is_update and find_on_disk(source, MODEL_FILES) is None:
        copies = copies_of(source.origin, bits, source.revision)
        if copies:
            return copies[0]

    quantized_fraction = (bits + QUANTIZATION_OVERHEAD_BITS) / UNQUANTIZED_BITS
    folder = fetch(source, MODEL_FILES, memory_fraction=quantized_fraction / ranks)
    quantization = stored_quantization(read_target_config(folder))
    if quantization:
        if quantization.get("bits") != bits:
            raise ArgumentError(f"{source} is already quantized, and not to {bits} bits. Leave out bits.")
        return folder

    check_has_tokenizer(folder)  # A copy without one would be of no use.
    if not source.is_pinned:
        return copy_by_content(source, folder, bits, trust_remote_code)
    destination = _pinned_conversion_folder(source, bits)
    return convert_once(folder, destination, bits, trust_remote_code, source.origin, source.revision)


def _pinned_conversion_folder(source: Source, bits: int) -> Path:
    """Return the folder for the quantized copy of a commit on the hub. It can be named without the original files."""
    return converted_folder(Path(source.location).name, f"{source.location}@{source.revision}", bits)


def is_on_disk(card: Card) -> bool:
    """Return whether a card's target can be loaded without a download."""
    if card.quantize and is_converted(_pinned_conversion_folder(card.target, card.quantize)):
        return True
    return find_on_disk(card.target, MODEL_FILES) is not None
