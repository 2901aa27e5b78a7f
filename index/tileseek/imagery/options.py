"""User options for rendering and tiling."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

_MAX_SINGLE_TILE_RATIO = 1.5


class Stretch(NamedTuple):
    """A requested stretch: the percentiles or the pixel values that become black and white."""

    kind: Literal["none", "percentiles", "values"]
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Stretch:
        """Parse `none`, percentiles such as `2%,98%`, or pixel values such as `0,3000`."""
        if text.strip().lower() == "none":
            return cls("none")
        try:
            low, high = (float(part.strip().removesuffix("%")) for part in text.split(","))
        except ValueError:
            raise ValueError(
                f"{text!r} is not a stretch; use none, percentiles such as 2%,98% or values such as 0,3000"
            ) from None
        if not (low < high and math.isfinite(high - low)):
            raise ValueError(f"the stretch {text!r} must have finite limits with low < high")
        if "%" not in text:
            return cls("values", low, high)
        if low < 0 or high > 100:
            raise ValueError(f"the percentiles {text!r} must be between 0 and 100")
        return cls("percentiles", low, high)


class ReadOptions(BaseModel):
    """Tiling and rendering options. `bands` and `stretch` override the automatic choice."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tile_size: int = Field(default=224, ge=16, le=8192)
    overlap: float = Field(default=0.25, ge=0, le=0.9)
    scales: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(default=(1, 2, 4), min_length=1)
    bands: tuple[Annotated[int, Field(ge=1)], ...] | None = None
    stretch: str | None = None

    def is_single_tile(self, width: int, height: int) -> bool:
        """Whether an image of this size is one tile, resized as a whole."""
        return max(width, height) <= _MAX_SINGLE_TILE_RATIO * self.tile_size

    @field_validator("scales")
    @classmethod
    def _sort_scales(cls, scales: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(scales)))

    @field_validator("bands")
    @classmethod
    def _check_bands(cls, bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if bands is not None and len(bands) not in (1, 3):
            raise ValueError(
                "expected one band for grayscale, or three for red, green and blue, such as 3,2,1"
            )
        return bands

    @field_validator("stretch")
    @classmethod
    def _check_stretch(cls, stretch: str | None) -> str | None:
        if stretch is None or stretch.strip().lower() == "auto":
            return None
        Stretch.parse(stretch)
        return stretch
