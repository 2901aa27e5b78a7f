"""UTF-8 decoding of caption files, and the plain text format."""

from collections.abc import Iterator
from pathlib import Path

from tileseek.captions.records import Caption
from tileseek.errors import CaptionError

MAX_FILE_BYTES = 500_000_000


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CaptionError(
                f"{path} exceeds the limit of {MAX_FILE_BYTES // 10**6} MB for a caption file."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CaptionError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CaptionError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8.") from error
    if "\0" in text:
        raise CaptionError(f"{path} is not UTF-8 text (it contains NUL bytes); save it as UTF-8.")
    return text.replace("\N{NO-BREAK SPACE}", " ")


def read_plain_text(text: str) -> Iterator[Caption]:
    """Return one caption per non-blank line."""
    return (Caption(line) for line in map(str.strip, text.split("\n")) if line)


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines, without trailing blank lines."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]
