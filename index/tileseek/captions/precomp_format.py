"""The precomp layout: `SPLIT_caps.txt` with one caption per line, and `SPLIT_filename.txt` with the image names."""

import re
from collections.abc import Iterator
from pathlib import Path

from tileseek.captions.records import SPLIT_NAMES, Caption
from tileseek.captions.text_format import read_lines
from tileseek.errors import CaptionError

_FILE_NAME_PATTERN = re.compile(r"(?P<split>.+)_(?:caps|filename)(?P<rest>(?:_\w+)?\.txt)")


def find_file_pair(path: Path) -> tuple[Path, Path] | None:
    """Return the caption file and the image name file if `path` is one of a precomp pair, else None."""
    if match := _FILE_NAME_PATTERN.fullmatch(path.name):
        captions_file, names_file = (
            path.with_name(f"{match['split']}_{kind}{match['rest']}") for kind in ("caps", "filename")
        )
        if captions_file.is_file() and names_file.is_file():
            return captions_file, names_file
        if path == names_file and path.is_file():
            raise CaptionError(
                f"{path} lists images, but {captions_file.name} is missing from its directory."
            )
    return None


def read_directory(directory: Path) -> Iterator[Caption]:
    pairs = [pair for path in sorted(directory.glob("*_caps.txt")) if (pair := find_file_pair(path))]
    if not pairs:
        raise CaptionError(
            f"{directory} is a directory without train_caps.txt and train_filename.txt; pass a file."
        )
    for pair in pairs:
        yield from read_file_pair(*pair)


def read_file_pair(captions_file: Path, names_file: Path) -> Iterator[Caption]:
    """Each image name applies to the same number of consecutive captions."""
    texts, image_names = read_lines(captions_file), list(filter(None, read_lines(names_file)))
    if image_names and len(texts) % len(image_names):  # Empty lines are then separators, not blank captions.
        texts = list(filter(None, texts))
    if not image_names or len(texts) % len(image_names):
        raise CaptionError(
            f"{captions_file} has {len(texts)} captions and {names_file.name} has {len(image_names)} names. "
            "Expected one name per caption, or the same number of captions for each name."
        )
    split = SPLIT_NAMES.get(captions_file.name.partition("_")[0].lower())
    for index, text in enumerate(texts):
        yield Caption(text, image_names[index * len(image_names) // len(texts)], split)
