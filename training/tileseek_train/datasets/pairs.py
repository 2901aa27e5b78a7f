"""A dataset: a caption file and an image directory, validated before any encoding."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tileseek.captions.reader import read_records
from tileseek.captions.records import Split, replace_surrogates
from tileseek.checksums import compute_sha256
from tileseek.errors import DataError, ImageError
from tileseek.hardware import get_cpu_count
from tileseek.imagery.whole_image import read_image
from tileseek_train.datasets.image_resolver import find_images
from tileseek_train.datasets.splits import assign_holdout_splits
from tileseek_train.runtime.progress import create_progress_bar, map_with_prefetch

_log = logging.getLogger(__name__)

_SPLIT_PRIORITY: tuple[Split, ...] = ("test", "val", "train")
_MAX_LISTED_ITEMS = 5


class Example(NamedTuple):
    file: Path
    digest: str
    """The first 24 hex digits of the file's SHA-256."""
    captions: tuple[str, ...]


def read_pixels(examples: Sequence[Example], size: int) -> NDArray[np.uint8]:
    """Return the images as (B, size, size, 3) uint8."""
    return np.stack([read_image(example.file, size) for example in examples])


@dataclass(slots=True)
class _Entry:
    captions: list[str] = field(default_factory=list)
    splits: tuple[Split, ...] = ()
    scene: str | None = None


class CaptionDataset:
    """Images are read on demand. Only those of the requested splits have to exist."""

    def __init__(self, caption_file: Path, image_directory: Path, *, skip_missing: bool = False) -> None:
        self._caption_file = caption_file
        self._image_directory = image_directory
        self._skip_missing = skip_missing
        self._entries = _read_entries(caption_file)
        self._files = find_images(self._entries, image_directory)

    def get_all_examples(self) -> list[Example]:
        return list(self._load_examples(list(self._entries)).values())

    def get_named_examples(self) -> list[tuple[str, Split, Example]]:
        """Return (name in the caption file, split, example) for the images of all splits."""
        return [
            (name, self._splits[name], example)
            for name, example in self._load_examples(list(self._splits)).items()
        ]

    def get_split(self, split: Split) -> list[Example]:
        names = [name for name, image_split in self._splits.items() if image_split == split]
        if not names:
            available_splits = ", ".join(sorted(set(self._splits.values())))
            raise DataError(f"{self._caption_file} has no {split} split, only: {available_splits}.")
        return list(self._load_examples(names).values())

    @cached_property
    def _splits(self) -> dict[str, Split]:
        entries = self._entries
        if not any(entry.splits for entry in entries.values()):
            _log.warning(
                "%s has no splits, so 10%% of its images are held out for test and 10%% for validation, "
                "deterministically and by scene. `evaluate --split all` scores every image.",
                self._caption_file,
            )
            return assign_holdout_splits(
                {name: entry.scene for name, entry in entries.items()}, ("test", "val")
            )
        _warn_about_images(
            [name for name, entry in entries.items() if not entry.splits], "have no split and are skipped"
        )
        _warn_about_images(
            [name for name, entry in entries.items() if len(entry.splits) > 1],
            "are in two splits and are kept only in the held-out one",
        )
        splits = {
            name: min(entry.splits, key=_SPLIT_PRIORITY.index)
            for name, entry in entries.items()
            if entry.splits
        }
        training = {name: entries[name].scene for name, split in splits.items() if split == "train"}
        if len(training) > 1 and "val" not in splits.values():
            _log.info(
                "%s has no validation split, so 10%% of its training images are held out.", self._caption_file
            )
            splits |= assign_holdout_splits(training, ("val",))
        return splits

    def _load_examples(self, names: list[str]) -> dict[str, Example]:
        self._check_failures(
            [name for name in names if name not in self._files], names, f"are not in {self._image_directory}"
        )
        resolved_names = [name for name in names if name in self._files]
        examples, unreadable = {}, []
        with create_progress_bar("Checking images", len(resolved_names), "image") as bar:
            for name, result in zip(
                resolved_names,
                map_with_prefetch(self._load_example, resolved_names, get_cpu_count()),
                strict=True,
            ):
                if isinstance(result, Example):
                    examples[name] = result
                else:
                    unreadable.append(result)
                bar.update()
        self._check_failures(unreadable, resolved_names, "are unreadable")
        return examples

    def _load_example(self, name: str) -> Example | str:
        """Return the example, or an error message if its image is unreadable."""
        file = self._files[name]
        try:
            read_image(file, 1)
            return Example(file, compute_sha256(file)[:24], tuple(self._entries[name].captions))
        except (ImageError, OSError) as error:
            return str(error).rstrip(".")

    def _check_failures(self, failures: list[str], names: list[str], reason: str) -> None:
        if len(failures) == len(names):
            raise DataError(f"All {len(names)} required images {reason}: {_format_items(failures)}.")
        if failures and not self._skip_missing:
            raise DataError(
                f"{len(failures)} of {len(names)} images {reason}: {_format_items(failures)}. Provide them, or pass "
                "--skip-missing."
            )
        _warn_about_images(failures, f"{reason} and are skipped")


def _read_entries(path: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = defaultdict(_Entry)
    blank_caption_images, unpaired_captions = [], []
    for caption in read_records(path):
        if caption.image is None:
            unpaired_captions += [caption.text] * bool(caption.text)
            continue
        entry = entries[posixpath.normpath(caption.image.replace("\\", "/"))]
        entry.scene = entry.scene or caption.scene
        if caption.split and caption.split not in entry.splits:
            entry.splits += (caption.split,)
        if caption.text:
            entry.captions.append(replace_surrogates(caption.text))
        else:
            blank_caption_images.append(caption.image)
    if blank_caption_images:
        _log.warning(
            "%d blank captions are skipped. Their images: %s",
            len(blank_caption_images),
            _format_items(dict.fromkeys(blank_caption_images)),
        )
    if not (captioned := {name: entry for name, entry in entries.items() if entry.captions}):
        raise DataError(f"{path} has no image-caption pairs. It needs the columns `image` and `caption`.")
    if unpaired_captions:
        _log.warning(
            "%d captions name no image and are skipped: %s",
            len(unpaired_captions),
            _format_items(unpaired_captions),
        )
    return captioned


def _warn_about_images(names: list[str], reason: str) -> None:
    if names:
        _log.warning("%d images %s: %s", len(names), reason, _format_items(names))


def _format_items(items: Collection[str]) -> str:
    return "; ".join(list(items)[:_MAX_LISTED_ITEMS]) + ("; …" if len(items) > _MAX_LISTED_ITEMS else "")
