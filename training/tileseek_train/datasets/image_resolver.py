"""Resolution of the image names in a caption file, which are often paths on another machine."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from tileseek.errors import DataError

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".jp2", ".bmp", ".webp"}


def find_images(names: Iterable[str], directory: Path) -> dict[str, Path]:
    """Map each of `names` to its file under `directory`. Names without a file are omitted."""
    if not directory.is_dir():
        raise DataError(f"--images must be a directory, and {directory} is not.")
    resolver, names_by_file = _ImageResolver(directory), dict[Path, str]()
    for name in names:
        if (file := resolver.resolve_name(name)) and (other := names_by_file.setdefault(file, name)) != name:
            raise DataError(
                f"The image names {other} and {name} both resolve to {file} under {directory}. Set --images to "
                "the directory that these paths are relative to."
            )
    return {name: file for file, name in names_by_file.items()}


class _ImageResolver:
    def __init__(self, root: Path) -> None:
        self.root = root

    def resolve_name(self, name: str) -> Path | None:
        """Return `root / name` if it exists, or else the file whose path shares the longest suffix with `name`."""
        path = PurePosixPath(name)
        if not path.is_absolute() and os.path.isfile(self.root / path):  # noqa: PTH113 (it never raises)
            return self.root / path
        expected_parents = PurePosixPath(name.lower()).parts[:-1]
        matches = defaultdict(list)
        for file in self._paths_by_name.get(path.name.lower(), ()):
            parents = PurePosixPath(file.lower()).parts[:-1]
            common_length = min(len(parents), len(expected_parents))
            if (
                parents[len(parents) - common_length :]
                == expected_parents[len(expected_parents) - common_length :]
            ):
                matches[common_length].append(file)
        if not matches:
            return Path(name) if path.is_absolute() and os.path.isfile(name) else None  # noqa: PTH113
        first, *others = sorted(matches[max(matches)])
        if others:
            raise DataError(
                f"{name} is ambiguous: it matches {self.root / first} and {self.root / others[0]}. Use its path "
                f"relative to {self.root} in the caption file."
            )
        return self.root / first

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """Relative paths by lower-case file name, with and without the extension."""
        files = defaultdict(list)
        for directory, _, names in os.walk(self.root, followlinks=True):
            relative_directory = Path(directory).relative_to(self.root).as_posix()
            for name in names:
                file, lowercase_name = f"{relative_directory}/{name}", PurePosixPath(name.lower())
                files[lowercase_name.name].append(file)
                if lowercase_name.suffix in _IMAGE_SUFFIXES:
                    files[lowercase_name.stem].append(file)
        return files
