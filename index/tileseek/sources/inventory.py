"""The files of a directory listing, and the sidecars of each image."""

import re
from collections.abc import Iterable
from functools import cached_property

from tileseek.geo import world_files
from tileseek.storage import backend, locations
from tileseek.storage.base import FileInfo
from tileseek.storage.retry import RemoteError

IMAGE_EXTENSIONS = (
    *(".tif", ".tiff", ".gtif", ".gtiff", ".cog", ".btf", ".jp2", ".j2k", ".ntf", ".nitf", ".vrt"),
    *world_files.NON_GEOREFERENCED_EXTENSIONS,
)
DOCUMENT_EXTENSIONS = (".json", ".geojson")

_NAME_SUFFIXES = (".aux.xml", ".ovr", ".msk")
"""Sidecars that append to the image's file name."""
_STEM_SUFFIXES = (".prj", ".imd", ".rpb", "_rpc.txt", "_metadata.xml")
"""Sidecars that replace the image's extension."""
_WORLD_FILE_SUFFIXES = {
    name[1:] for extension in IMAGE_EXTENSIONS for name in world_files.list_world_file_names(f"a{extension}")
}
_SIDECAR_SUFFIXES = (*_NAME_SUFFIXES, *_STEM_SUFFIXES, *_WORLD_FILE_SUFFIXES)
_METADATA_SUFFIXES = (
    *("_mtl.txt", "_mtl.xml", "_mtl.json"),
    *("mtd_tl.xml", "mtd_msil1c.xml", "mtd_msil2a.xml", "metadata.xml"),
)
_RELEVANT_SUFFIXES = (*IMAGE_EXTENSIONS, *DOCUMENT_EXTENSIONS, *_SIDECAR_SUFFIXES, *_METADATA_SUFFIXES)
_AUXILIARY_IMAGE = re.compile(
    r"\.SAFE[/\\](?:.*[/\\])?(?:QI_DATA|AUX_DATA|HTML|preview)[/\\]|\.SAFE[/\\][^/\\]*-ql\.jpg$|_udm2?(?:_clip)?\.tif$"
)


def is_relevant_file(name: str) -> bool:
    return name.lower().endswith(_RELEVANT_SUFFIXES)


class Inventory:
    """Listed files by location. A file that is not listed is looked up in its storage backend."""

    def __init__(self, files: Iterable[FileInfo] = ()) -> None:
        self.files = {file.location: file for file in sorted(files)}
        self._sidecars = {
            key: file
            for path, file in self.files.items()
            if (key := path.lower()).endswith(_SIDECAR_SUFFIXES)
        }

    @cached_property
    def images(self) -> dict[str, FileInfo]:
        """The image files, except the quality masks and previews of known products."""
        files = self.list_files(IMAGE_EXTENSIONS)
        return {file.location: file for file in files if not _AUXILIARY_IMAGE.search(file.location)}

    def list_files(self, extensions: tuple[str, ...]) -> list[FileInfo]:
        return [file for location, file in self.files.items() if location.lower().endswith(extensions)]

    def find_file(self, location: str) -> FileInfo | None:
        return self.files.get(location) or backend.stat_if_exists(location)

    def list_sidecars(self, image: str) -> list[FileInfo]:
        """The files next to `image` that affect how it is read."""
        if image in self.files:
            names = _list_sidecar_names(image.lower()) if self._sidecars else ()
            return [self._sidecars[name] for name in names if name in self._sidecars]
        if not locations.is_url(image):
            paths = (world_files.find_existing_file([name]) for name in _list_sidecar_names(image))
            return [backend.stat_file(path) for path in paths if path]
        # Each candidate costs a request, so only formats without their own georeferencing are probed.
        if "?" in image or locations.get_extension(image) not in world_files.NON_GEOREFERENCED_EXTENSIONS:
            return []
        candidates = (*world_files.list_world_file_names(image), f"{image}.aux.xml")
        return list(filter(None, map(_stat_remote_sidecar, candidates)))


def _stat_remote_sidecar(url: str) -> FileInfo | None:
    try:
        return backend.stat_file(url)
    except RemoteError as error:
        if error.is_transient:  # Treating this as absence would drop the image's georeferencing.
            raise
        return None


def _list_sidecar_names(image: str) -> list[str]:
    stem = image.rpartition(".")[0]
    return [
        *world_files.list_world_file_names(image),
        *(image + suffix for suffix in _NAME_SUFFIXES),
        *(stem + suffix for suffix in _STEM_SUFFIXES),
    ]
