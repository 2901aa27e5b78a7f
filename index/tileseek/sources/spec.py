"""How to open a source. A spec is stored with the source, as JSON."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from tileseek.imagery.options import ReadOptions

SourceKind = Literal["image_file", "band_files", "vrt", "stac"]


class SourceSpec(BaseModel):
    """A stored spec has no credentials, and its file references are relative to the source's location.

    The names and order of the fields are part of the index format, since source signatures hash the JSON.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: SourceKind = "image_file"
    image: str | None = None
    """A multi-band file."""
    visual: str | None = None
    """A true-colour file, which is preferred unless the user selects bands."""
    band_files: dict[int, str] = {}
    """One file for each band number."""
    colour: tuple[int, ...] | None = None
    """The red, green and blue band numbers of `image` or `band_files`, if the product states them."""
    metadata: str | None = None
    """The product's metadata file, which has the acquisition time."""
    acquired: datetime | None = None
    remote_sidecars: bool = False
    """Whether a remote file has sidecars. If not, none is requested."""
    time_range: tuple[datetime, datetime] | None = None
    """The start and end of the acquisition, for a composite or mosaic."""

    @classmethod
    def from_json(cls, text: str) -> SourceSpec:
        return cls.model_validate_json(text) if text else DEFAULT_SPEC

    def to_json(self) -> str:
        """The empty string for a single image file."""
        return "" if self == DEFAULT_SPEC else self.model_dump_json(exclude_defaults=True)

    def list_references(self) -> list[str]:
        return list(filter(None, (self.image, self.visual, self.metadata, *self.band_files.values())))

    def map_references(self, function: Callable[[str], str]) -> SourceSpec:
        if not self.list_references():
            return self
        files = {
            name: function(value)
            for name in ("image", "visual", "metadata")
            if (value := getattr(self, name))
        }
        band_files = {band: function(reference) for band, reference in self.band_files.items()}
        return self.model_copy(update=files | {"band_files": band_files})

    def uses_visual(self, options: ReadOptions) -> bool:
        return bool(self.visual) and not (options.bands and (self.image or self.band_files))

    def get_default_bands(self) -> tuple[int, ...]:
        """Of `band_files`: red, green and blue if all are present, and otherwise one band."""
        present = tuple(band for band in self.colour or () if band in self.band_files)
        return present if present == self.colour else present[:1] or (min(self.band_files),)

    def list_rendered_references(self, options: ReadOptions) -> list[str]:
        """The files whose pixels are read under `options`. The empty reference is the source's own location."""
        if self.visual and self.uses_visual(options):
            return [self.visual]
        if self.band_files:
            bands = options.bands or self.get_default_bands()
            return [self.band_files[band] for band in bands if band in self.band_files]
        return [self.image or ""]


DEFAULT_SPEC = SourceSpec()
