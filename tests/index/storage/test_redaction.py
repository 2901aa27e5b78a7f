from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tileseek.errors import InvalidRequestError
from tileseek.storage.credentials import Credentials
from tileseek.storage.locations import iter_parents, normalize_location
from tileseek.storage.redaction import redact, strip_credentials

URL = "https://example.org/a.tif"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("sv=2021&st=1&se=2&sr=c&sp=rl&skoid=a&sktid=b&skt=c&ske=d&sks=b&skv=e&sig=AB%2F", ""),
        ("X-Amz-Algorithm=A&X-Amz-Credential=B&X-Amz-Expires=1&X-Amz-Signature=C&x-id=GetObject", ""),
        ("X-Goog-Algorithm=A&X-Goog-Signature=B&generation=7", "?generation=7"),
        ("AWSAccessKeyId=A&Expires=1&Signature=B", ""),
        ("Policy=A&Signature=B&Key-Pair-Id=C", ""),
        ("id=1&token=A", "?id=1"),
        ("access_token=A&id=2&api_key=B&subscription-key=C&PASSWORD=D", "?id=2"),
        ("key=AIzaSyA", ""),
        ("key=scenes/a.tif", "?key=scenes/a.tif"),
        ("sr=4326&st=2020&expires=never", "?sr=4326&st=2020&expires=never"),
        ("collections=a,b&datetime=2020-01-01/..&q=%2F+", "?collections=a,b&datetime=2020-01-01/..&q=%2F+"),
    ],
)
def test_only_signing_parameters_are_stripped(query, expected):
    assert strip_credentials(f"{URL}?{query}") == URL + expected
    assert strip_credentials(f"https://me:p@ss@example.org/a.tif?{query}#part") == f"{URL}{expected}#part"


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126, exclude_characters="&#"), max_size=12))
def test_no_secret_survives_stripping_or_redaction(noise):
    secret = f"AB{noise}SECRET"
    for url in (f"{URL}?sig={secret}", f"https://me:{quote(secret, safe='')}@example.org/a.tif"):
        assert strip_credentials(url) == URL
        assert Credentials([url]).authorize(URL) == url
        assert redact(f"cannot open '{url}': refused") == f"cannot open '{URL}': refused"


@pytest.mark.parametrize(
    "url", ["https://me:SEC/RET@example.org/a", "https://me:SEC#RET@example.org", "s3://me:SECRET@b/a"]
)
def test_a_malformed_password_is_refused_without_being_shown(url):
    with pytest.raises(InvalidRequestError) as error:
        normalize_location(url)
    assert "SEC" not in str(error.value) + redact(url)


def test_a_prefix_applies_to_urls_below_it_on_the_same_origin():
    credentials = Credentials(["https://me:pw@example.org/", "https://example.org/data/?token=T"])
    assert (
        credentials.authorize("https://example.org/data/x/get?id=1")
        == "https://me:pw@example.org/data/x/get?id=1&token=T"
    )
    assert (
        credentials.authorize("https://example.org/database.tif") == "https://me:pw@example.org/database.tif"
    )
    for other in (
        "http://example.org/data/a",
        "https://example.org.example.com/data/a",
        "https://example.org:8443/a",
    ):
        assert credentials.authorize(other) == other


def test_a_new_password_replaces_only_that_of_the_same_user_and_host():
    urls = ["https://me:old@a.example/1", "https://you:old@a.example/2", "https://me:old@b.example/3"]
    merged = Credentials(urls).merge(["https://me:new@a.example/4"])
    assert list(merged) == ["https://me:new@a.example/1", *urls[1:], "https://me:new@a.example/4"]


def test_slashes_in_a_query_are_not_path_separators():
    url = "https://example.org/v1/search?datetime=2020-01-01/"
    assert normalize_location(url) == url
    assert list(iter_parents(url)) == [url, "https://example.org/v1", "https://example.org"]
