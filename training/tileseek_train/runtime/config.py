"""The base class of settings and stored configuration."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
