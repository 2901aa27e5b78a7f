"""The service's settings. Each is also an environment variable, such as TILESEEK_PORT."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FilePath, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tileseek.hardware import Device


def _split_names(names: Any) -> Any:
    return names.lower().replace(",", " ").split() if isinstance(names, str) else names


_NameList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_names)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TILESEEK_", env_ignore_empty=True, frozen=True)

    index: Path
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    device: Device = "auto"
    wait: bool = False
    """Start without an index, and become ready once it has tiles."""

    credentials: FilePath | None = None
    """A file of URLs with passwords or tokens, for the thumbnails of remote sources."""

    api_key: SecretStr | None = None
    allowed_hosts: _NameList = ()
    """Host names accepted without an API key, besides localhost and IP addresses; `*` accepts any."""
    cors_origins: _NameList = ()
    """Origins whose scripts may call the API."""

    max_upload_mb: int = Field(default=100, ge=1)
    max_queue: int = Field(default=256, ge=1)
    """The maximum length of each work queue."""

    examples: str = ""
    """The queries that the page suggests, separated by semicolons."""
    basemap_url: str | None = Field(default=None, pattern=r"^https?://.*\{z\}")
    basemap_attribution: str = ""

    log_format: Literal["auto", "json", "text"] = "auto"
    access_log: bool = True

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not (
            (text := key.get_secret_value()) and all("!" <= character <= "~" for character in text)
        ):
            raise ValueError(
                "the key is sent in an HTTP header, so it must be printable ASCII without spaces"
            )
        return key
