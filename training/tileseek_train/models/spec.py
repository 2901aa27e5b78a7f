"""The model specification: architecture, preprocessing and α."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from tileseek.errors import ModelError
from tileseek_train.runtime.config import StrictModel

FORMAT = 1
DEFAULT_ALPHA = 0.9


class AdapterSpec(StrictModel):
    """The layers that MPS-CLIP adds to the backbone."""

    width: int = Field(128, gt=0, multiple_of=32)
    attention: bool = True
    gate: bool = True
    perspectives: int = Field(4, ge=0)
    """The number of heads. With 0, the local vectors are the tokens."""
    residual_heads: bool = True
    """Whether each head has a residual connection, and so starts as the identity."""
    pooling: Literal["token", "mean"] = "token"


class RefinerSpec(StrictModel):
    """The layers that TriSim adds to the backbone."""

    layers: int = Field(2, ge=1)
    heads: int = Field(8, ge=1)
    hidden: int = Field(2048, ge=1)
    igdo: bool = True
    gain: float = 1.0
    """IGDO's λ."""


class ModelSpec(StrictModel):
    format: int = FORMAT
    backbone: dict[str, Any]
    """The arguments of open_clip's `CLIP`."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    adapters: AdapterSpec | None = None
    refiner: RefinerSpec | None = None
    alpha: float = Field(DEFAULT_ALPHA, ge=0, le=1)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise ModelError(
                    f"{path} has format {fields['format']} and this tileseek reads up to {FORMAT}; "
                    "upgrade tileseek."
                )
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{path} is not a valid model specification: {error}") from error

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the fields that, together with the weights, determine the embeddings."""
        return self.model_dump(mode="json", exclude={"format", "alpha"}, exclude_defaults=True)
