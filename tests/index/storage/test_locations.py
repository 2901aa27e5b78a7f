"""Normalization and redaction of locations."""

import pytest

from tileseek.errors import InvalidRequestError
from tileseek.storage.locations import normalize_location
from tileseek.storage.redaction import redact


def test_locations_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert normalize_location("a/../b/") == f"{tmp_path}/b"
    assert normalize_location("file:///data/a%20b.tif") == "/data/a b.tif"
    assert normalize_location("S3://bucket/prefix/") == "s3://bucket/prefix"
    for invalid_location in ("", "ftp://host.invalid/a.tif", "s3://"):
        with pytest.raises(InvalidRequestError):
            normalize_location(invalid_location)


def test_credentials_are_redacted():
    text = "see 'https://me:p@ss@host.invalid/a.tif?sig=1:2&b=c': and /vsicurl/http://h.invalid/b?k=v: gone. Why?"
    assert redact(text) == "see 'https://host.invalid/a.tif': and /vsicurl/http://h.invalid/b: gone. Why?"
