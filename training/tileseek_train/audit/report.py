"""The audit report: two CSV files and an HTML page."""

import base64
import io
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

from PIL import Image

from tileseek.csv_export import to_csv
from tileseek.imagery.whole_image import read_image

HTML_FILE, PAIRS_FILE, DUPLICATES_FILE = "index.html", "pairs.csv", "duplicates.csv"

_MAX_CARDS = 300
_THUMBNAIL_SIZE = 224


class ImageRecord(NamedTuple):
    name: str
    """The image's name in the caption file."""
    split: str
    file: Path


class ScoredPair(NamedTuple):
    image: ImageRecord
    caption: str
    suspicion: float
    fit: float


class DuplicatePair(NamedTuple):
    first: ImageRecord
    second: ImageRecord
    match: float


class AuditReport(NamedTuple):
    pairs: list[ScoredPair]
    """In ascending order of `fit`."""
    duplicates: list[DuplicatePair]


def write_report(report: AuditReport, subject: str, directory: Path) -> None:
    pairs, duplicates = report
    tables = {
        PAIRS_FILE: to_csv(
            ["rank", "image", "split", "caption", "suspicion", "fit"],
            (
                (rank, image.name, image.split, caption, round(suspicion, 4), round(fit, 4))
                for rank, (image, caption, suspicion, fit) in enumerate(pairs, 1)
            ),
        ),
        DUPLICATES_FILE: to_csv(
            ["image", "split", "other_image", "other_split", "match"],
            (
                (first.name, first.split, second.name, second.split, round(match, 4))
                for first, second, match in duplicates
            ),
        ),
    }
    page = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        subject=escape(subject),
        pair_count=_format_count(len(pairs)),
        duplicate_count=_format_count(len(duplicates)),
        pairs="\n".join(map(_render_pair_card, pairs[:_MAX_CARDS])),
        duplicates="\n".join(map(_render_duplicate_card, duplicates[:_MAX_CARDS])),
    )
    for name, text in (tables | {HTML_FILE: page}).items():
        # Excel needs the BOM. A file name that is not UTF-8 is escaped.
        (directory / name).write_text(text, encoding="utf-8-sig", errors="backslashreplace", newline="")


def _format_count(total: int) -> str:
    return f"the first {_MAX_CARDS} of {total:,}" if total > _MAX_CARDS else f"{total:,}"


def _render_pair_card(pair: ScoredPair) -> str:
    return f"<li>{_render_figure(pair.image)}<p>{escape(pair.caption)}</p><b>Suspicion {pair.suspicion:.2f}</b></li>"


def _render_duplicate_card(duplicate: DuplicatePair) -> str:
    figures = _render_figure(duplicate.first) + _render_figure(duplicate.second)
    return f"<li><div>{figures}</div><b>Match {duplicate.match:.2f}</b></li>"


def _render_figure(image: ImageRecord) -> str:
    jpeg = io.BytesIO()
    Image.fromarray(read_image(image.file, _THUMBNAIL_SIZE)).save(jpeg, "JPEG", quality=85)
    return (
        f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
        f"<figcaption>{escape(image.name)} · {image.split}</figcaption></figure>"
    )
