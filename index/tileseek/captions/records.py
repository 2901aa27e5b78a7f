"""The `Caption` record, and the mapping of keys or columns to its fields."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tileseek.errors import CaptionError

Split = Literal["train", "val", "test"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# In order of preference, in the form that `_normalize_key` returns.
_IMAGE_KEYS = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "imagefilename", "imagefile", "imagename"),
    *("imgname", "image", "img", "file", "images", "imageid", "imgid"),
)
_TEXT_KEYS = ("sentences", "captions", "caption", "raw", "sentence", "text", "description", "title")
_SPLIT_KEYS = ("split", "set", "subset", "partition")
_SCENE_KEYS = ("scene", "sceneid", "scenename")
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class Caption(NamedTuple):
    text: str
    """Empty if the caption is blank. Text from JSON may contain unpaired surrogates."""
    image: str | None = None
    """The image name as written in the file."""
    split: Split | None = None
    scene: str | None = None


@dataclass(frozen=True)
class FieldKeys:
    """The keys or columns that hold each field of a `Caption`."""

    texts: tuple[str, ...]
    image: tuple[str, ...]
    """The file name's key, preceded by the directory's key if there is one."""
    split: str | None
    scene: str | None


@lru_cache(maxsize=256)
def detect_fields(names: tuple[str, ...]) -> FieldKeys:
    """Match `names` ignoring case and punctuation. Caption keys may be numbered (`raw`, `raw_1`, ...)."""
    by_normalized_key = {_normalize_key(name): name for name in names}

    def find_first_key(candidates: Iterable[str]) -> str | None:
        return next((by_normalized_key[name] for name in candidates if name in by_normalized_key), None)

    text_key_groups = (
        tuple(name for name in names if _normalize_key(name).rstrip("0123456789") == stem)
        for stem in _TEXT_KEYS
    )
    image: tuple[str | None, ...] = (find_first_key(_IMAGE_KEYS),)
    if {"filepath", "filename"} <= by_normalized_key.keys():
        image = (by_normalized_key["filepath"], by_normalized_key["filename"])
    return FieldKeys(
        next(filter(None, text_key_groups), ()),
        tuple(filter(None, image)),
        find_first_key(_SPLIT_KEYS),
        find_first_key(_SCENE_KEYS),
    )


def parse_record(record: Mapping[str, Any], error_location: str) -> Iterator[Caption]:
    """Yield the record's captions, or one blank caption if it has none. `error_location` prefixes error messages."""
    fields = detect_fields(tuple(record))
    if not fields.texts and not fields.image:
        raise CaptionError(
            f"{error_location} has no caption among its keys ({', '.join(record)}); name it `caption`."
        )
    image = _join_image_name([record[key] for key in fields.image], error_location)
    split = _to_optional_string(record.get(fields.split or ""))
    scene = _to_optional_string(record.get(fields.scene or ""))
    texts = [text for key in fields.texts for text in _iter_texts(record[key], error_location)]
    if len(fields.texts) > 1:  # An image with fewer captions has empty numbered columns.
        texts = list(filter(None, texts))
    for text in texts or [""]:
        yield Caption(text, image, parse_split(split, error_location) if split else None, scene)


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates with U+FFFD. JSON can escape them, but UTF-8 cannot encode them."""
    return _SURROGATE_PATTERN.sub("\ufffd", text)


def parse_split(name: str, error_location: str) -> Split:
    if (split := SPLIT_NAMES.get(name.strip().lower())) is None:
        raise CaptionError(f"{error_location}: {name!r} is not a split; use train, val or test.")
    return split


def _iter_texts(value: Any, error_location: str) -> Iterator[str]:
    if value is None or isinstance(value, str):
        yield (value or "").strip()
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item, error_location)
    elif isinstance(value, dict) and (keys := detect_fields(tuple(value)).texts):
        yield from _iter_texts(value[keys[0]], error_location)
    else:
        raise CaptionError(f"{error_location}: a caption must be text, not {str(value)[:60]}.")


def _join_image_name(parts: list[Any], error_location: str) -> str | None:
    if any(isinstance(part, dict | list) for part in parts):
        raise CaptionError(f"{error_location}: an image must be a file name, not {str(parts[-1])[:60]}.")
    names = [name for part in parts if (name := _to_optional_string(part))]
    if len(names) == 2 and names[0].endswith(names[1]):
        names.pop()
    return "/".join(names) or None


def _to_optional_string(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _normalize_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())
