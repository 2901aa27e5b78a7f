"""The files that a VRT refers to."""

import re
from collections.abc import Callable
from xml.etree import ElementTree

from tileseek.errors import ImageError
from tileseek.storage import backend, locations
from tileseek.storage.redaction import format_error

_FILE_TAGS = ("SourceFilename", "SourceDataset")


def is_vrt(location: str) -> bool:
    return locations.get_extension(location) == ".vrt"


def list_files_by_band(vrt: str, ancestors: frozenset[str] = frozenset()) -> list[set[str]]:
    """The image files of each band, through nested VRTs. A malformed VRT has none, and fails when it is opened."""
    try:
        root = ElementTree.fromstring(backend.read_bytes(vrt))
    except ElementTree.ParseError:
        return []
    except OSError as error:
        if backend.is_not_found(error):
            return []
        raise
    bands = [_list_references(vrt, band) for band in root.findall("VRTRasterBand")]
    if not any(bands):  # Warped and pansharpened VRTs name their files outside the bands.
        bands = [_list_references(vrt, root)]
    ancestors |= {vrt}
    nested_files = {
        location: set() if location in ancestors else list_files(location, ancestors)
        for location in filter(is_vrt, set[str]().union(*bands))
    }
    return [{file for location in band for file in nested_files.get(location, {location})} for band in bands]


def list_files(vrt: str, ancestors: frozenset[str] = frozenset()) -> set[str]:
    return set[str]().union(*list_files_by_band(vrt, ancestors))


def check_files(vrt: str) -> set[str]:
    """Return the VRT's files. Raise `ImageError` if a local one is missing, which GDAL would render as black."""
    try:
        files = list_files(vrt)
        for location in sorted(files):
            # A colon marks a URL, or a subdataset such as NETCDF:file:variable.
            is_local = ":" not in location and not location.startswith("/vsi")
            if is_local and backend.stat_if_exists(location) is None:
                raise ImageError(f"the VRT refers to {location}, which does not exist")
    except OSError as error:
        raise ImageError(f"cannot read the VRT's files: {format_error(error)}") from None
    return files


def rewrite_references(vrt: str, content: bytes, get_gdal_path: Callable[[str], str]) -> bytes:
    """The XML `content` of `vrt`, with each path or URL replaced by `get_gdal_path` of its absolute location."""
    try:
        root = ElementTree.fromstring(content)
    except ElementTree.ParseError:
        return content
    for node in _list_file_nodes(root):
        reference = _parse_reference(node)
        if reference.startswith("/vsi") or (":" in reference and not locations.is_url(reference)):
            continue
        if reference.startswith("/") and locations.is_url(vrt):
            raise OSError(f"a remote VRT cannot refer to the local file {reference}")
        node.text = get_gdal_path(locations.resolve_reference(vrt, reference))
        node.set("relativeToVRT", "0")
    return bytes(ElementTree.tostring(root))


def _list_file_nodes(element: ElementTree.Element) -> list[ElementTree.Element]:
    return [node for tag in _FILE_TAGS for node in element.iter(tag)]


def _parse_reference(node: ElementTree.Element) -> str:
    return re.sub("^/vsis3/", "s3://", (node.text or "").strip().removeprefix("/vsicurl/"))


def _list_references(vrt: str, element: ElementTree.Element) -> set[str]:
    references = map(_parse_reference, _list_file_nodes(element))
    return {locations.resolve_reference(vrt, text) for text in references if locations.can_follow(vrt, text)}
