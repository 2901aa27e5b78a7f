"""The source kinds, and opening a stored source through the provider of its kind."""

from tileseek.imagery.options import ReadOptions
from tileseek.imagery.rendering.render import Rendering
from tileseek.imagery.scene import Scene, create_scene
from tileseek.sources.band_files import BandFilesProvider
from tileseek.sources.base import SourceProvider
from tileseek.sources.image_file import ImageFileProvider
from tileseek.sources.spec import SourceKind, SourceSpec
from tileseek.sources.stac.provider import StacProvider
from tileseek.sources.vrt import VrtProvider
from tileseek.storage.credentials import Credentials
from tileseek.storage.locations import resolve_reference

PROVIDERS: dict[SourceKind, SourceProvider] = {
    provider.kind: provider
    for provider in (BandFilesProvider(), StacProvider(), VrtProvider(), ImageFileProvider())
}
"""In the order of discovery. The last one accepts any file."""


def open_source(
    location: str,
    spec_json: str,
    options: ReadOptions,
    credentials: Credentials,
    rendering: Rendering | None = None,
) -> Scene:
    """Open a source as discovery described it. Passing its stored `rendering` avoids sampling the raster."""
    spec = SourceSpec.from_json(spec_json).map_references(
        lambda reference: credentials.authorize(resolve_reference(location, reference))
    )
    raster, bands = PROVIDERS[spec.kind].open(credentials.authorize(location), spec, options)
    return create_scene(raster, location, options, rendering, bands, spec.metadata, spec.acquired)
