"""Separating the credentials in a URL from the part that identifies the file."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_URL = re.compile(r"(https?://)(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?(#.*)?", re.DOTALL)
_SECRET_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|.*(?:token|secret|password|signature|credentials?)_*|"
    r".*(?:api|access|auth|app|subscription)[-_]?key(?:[-_]?id)?|sig|auth|authorization|jwt|hmac|hdnts|passwd|pwd"
)
# These have other meanings too, so they count only in a URL that has a signature.
_SIGNED_PARAMETER = re.compile(
    r"s(?:v|s|rt|r|p|t|e|i|ip|pr|dd|es|cid|[au]oid|duoid|k(?:oid|tid|dutid|[tesv]))|rsc[cdelt]|"
    r"expires|policy|key-pair-id|keyname|googleaccessid|urlprefix|x-id|a-userid|response-.*"
)
_IDENTIFIER = re.compile(r"\d*|.*[./].*")

_USERINFO_IN_TEXT = re.compile(r"(://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)\S*)@")
_QUERY_IN_TEXT = re.compile(r"((?:://|/vsi)[^\s?]*|(?=\?[^\s=]+=))\?\S*?(?=['\"]?[:,.)]?(?:\s|$))")


class UrlParts(NamedTuple):
    """An http(s) URL, split without decoding. `query` and `signing_query` hold `name=value` strings."""

    scheme: str
    userinfo: str
    address: str
    """The host, port and path."""
    query: tuple[str, ...]
    signing_query: tuple[str, ...]
    fragment: str

    @classmethod
    def parse(cls, location: str) -> UrlParts | None:
        """None unless `location` is an http(s) URL."""
        if (match := _URL.fullmatch(location)) is None:
            return None
        scheme, userinfo, address, query, fragment = match.groups("")
        pairs = query.split("&") if query else []
        names = [unquote(pair.partition("=")[0]).lower() for pair in pairs]
        is_signed = any(name == "sig" or name.endswith("signature") for name in names)
        public, signing = list[str](), list[str]()
        for name, pair in zip(names, pairs, strict=True):
            is_credential = (
                _SECRET_PARAMETER.fullmatch(name)
                or (is_signed and _SIGNED_PARAMETER.fullmatch(name))
                # `key` is an API key, unless its value is a number or a file's name.
                or (name == "key" and not _IDENTIFIER.fullmatch(unquote(pair.partition("=")[2])))
            )
            (signing if is_credential else public).append(pair)
        return cls(scheme, userinfo, address, tuple(public), tuple(signing), fragment)

    @property
    def origin(self) -> str:
        return self.scheme + self.address.partition("/")[0]

    def to_url(self) -> str:
        query = "&".join(self.query + self.signing_query)
        userinfo = self.userinfo and f"{self.userinfo}@"
        return f"{self.scheme}{userinfo}{self.address}{query and f'?{query}'}{self.fragment}"


def strip_credentials(location: str) -> str:
    """`location` without its user name, password and signing parameters. Other query parameters stay.

    >>> strip_credentials("https://user:password@example.org/get?id=1&token=abc")
    'https://example.org/get?id=1'
    """
    parts = UrlParts.parse(location) if "?" in location or "@" in location else None
    if parts is None or not (parts.userinfo or parts.signing_query):
        return location
    return parts._replace(userinfo="", signing_query=()).to_url()


def replace_userinfo(url: str, userinfo: str) -> str:
    """`url` with another `user:password`, or with none. The rest is unchanged, byte for byte."""
    return re.sub(r"^(https?://)(?:[^/?#]*@)?", lambda match: match[1] + (userinfo and f"{userinfo}@"), url)


def redact(text: str) -> str:
    """Free text, such as a library's error message, without the userinfo and whole query of each URL in it."""
    return _QUERY_IN_TEXT.sub(r"\1", _USERINFO_IN_TEXT.sub(r"\1", text))


def format_error(error: Exception) -> str:
    """The message of `error`, without errno and credentials."""
    return redact(getattr(error, "strerror", None) or str(error))
