"""Images of stored tiles, read from their sources and rendered as they were indexed."""

from PIL import Image, ImageDraw

from tileseek.errors import ImageError, NotFoundError
from tileseek.geo.window import Window
from tileseek.imagery.options import ReadOptions
from tileseek.imagery.rendering.render import Rendering
from tileseek.imports import import_lock
from tileseek.search.availability import check_unchanged
from tileseek.storage.credentials import Credentials
from tileseek.storage.locations import is_url
from tileseek.storage.retry import limit_retry_time
from tileseek.store.sources import StoredSource
from tileseek.store.tiles import StoredTile

_CONTEXT_FACTOR = 3
_OUTLINE_COLOUR = (255, 214, 10)
_RETRY_TIMEOUT_SECONDS = 5


def read_window(source: StoredSource, credentials: Credentials, window: Window, size: int) -> Image.Image:
    """The window, resized so that its longer side is `size`. Raises `NotFoundError` if the source has changed."""
    with import_lock:  # A search without thumbnails needs no decoder.
        from tileseek.sources.providers import open_source

    version = source.version
    options = ReadOptions.model_validate_json(version.options)
    rendering = Rendering.model_validate_json(source.metadata.rendering)
    width, height = (max(1, round(size * side / max(window[2:]))) for side in window[2:])
    with limit_retry_time(_RETRY_TIMEOUT_SECONDS):
        try:
            with open_source(version.path.location, version.spec, options, credentials, rendering) as scene:
                pixels = scene.read(window, width, height)
        except ImageError as error:
            check_unchanged(source, credentials)
            cause = (
                f": {error}" if is_url(version.path.location) else ""
            )  # A local error may contain a server path.
            raise NotFoundError(f"The source {version.path.name} cannot be read now{cause}.") from error
        check_unchanged(source, credentials)  # After the read, so that a change during it is detected too.
    return Image.fromarray(pixels)


def read_context_image(tile: StoredTile, credentials: Credentials, size: int) -> Image.Image:
    """Three times the tile's width and height, clipped to its source, with the tile outlined."""
    window, metadata = tile.window, tile.source.metadata
    col, width = _expand_interval(window.col, window.width, metadata.width)
    row, height = _expand_interval(window.row, window.height, metadata.height)
    context = Window(col, row, width, height)
    image = read_window(tile.source, credentials, context, size)
    if context != window:
        scale = size / max(width, height)
        left, top = (window.col - col) * scale, (window.row - row) * scale
        box = (left, top, left + max(0, window.width * scale - 1), top + max(0, window.height * scale - 1))
        ImageDraw.Draw(image).rectangle(box, outline=_OUTLINE_COLOUR, width=max(1, size // 256))
    return image


def _expand_interval(start: int, length: int, limit: int) -> tuple[int, int]:
    """The start and length of the centred, expanded interval, shifted to lie within 0 to `limit`."""
    new_length = min(_CONTEXT_FACTOR * length, limit)
    return min(max(0, start - (new_length - length) // 2), limit - new_length), new_length
