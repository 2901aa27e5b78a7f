"""The results of discovery. No location in them has credentials."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tileseek.sources.spec import DEFAULT_SPEC, SourceSpec
from tileseek.storage import locations
from tileseek.storage.backend import is_not_found
from tileseek.storage.base import FileInfo
from tileseek.storage.redaction import format_error, strip_credentials

FileVersions = tuple[tuple[str, str], ...]
"""(reference, `FileInfo.version`) of each file of a source, sorted. The empty reference is its own location."""


@dataclass(frozen=True, slots=True)
class Source:
    """An image file or scene."""

    location: str
    """Identifies the source. For band files and STAC items it need not be a file."""
    signature: str
    """Changes when any of its files does, and not when its root moves."""
    modified: float | None
    """The latest modification time of its files."""
    spec: str
    """A `SourceSpec` as JSON."""
    files: FileVersions
    replaces: tuple[str, ...] = ()
    """Locations that would be separate sources if they were not part of this one."""
    aliases: tuple[str, ...] = ()
    """Other locations under which an index may have stored or removed this source."""
    urls: tuple[str, ...] = ()
    """The http(s) URLs of its files, with their credentials."""

    @classmethod
    def create(
        cls,
        location: str,
        files: Sequence[FileInfo],
        spec: SourceSpec = DEFAULT_SPEC,
        replaces: Iterable[str] = (),
        aliases: Iterable[str] = (),
    ) -> Source:
        """The arguments have absolute locations, which may have credentials."""
        if (
            spec is DEFAULT_SPEC
            and len(files) == 1
            and not (replaces or aliases or locations.is_url(location))
        ):
            return cls(location, files[0].version, files[0].modified, "", (("", files[0].version),))
        location = strip_credentials(location)

        def make_reference(target: str) -> str:
            return locations.make_reference(location, strip_credentials(target))

        references = {
            ""
            if strip_credentials(file.location) == location
            else make_reference(file.location): file.version
            for file in files
        }
        relative_spec = spec.map_references(make_reference)
        replaced = set(map(strip_credentials, replaces))
        is_single_file = len(files) == 1 and not replaced and _describe_spec(location, relative_spec) == ""
        return cls(
            location,
            files[0].version
            if is_single_file
            else compute_signature(location, references.values(), relative_spec),
            max((file.modified for file in files if file.modified is not None), default=None),
            relative_spec.to_json(),
            tuple(sorted(references.items())),
            tuple(sorted(replaced - {location})),
            tuple(sorted(set(map(strip_credentials, aliases)) - {location})),
            tuple(filter(locations.is_http, [*spec.list_references(), *(file.location for file in files)])),
        )


def compute_signature(location: str, versions: Iterable[str], spec: SourceSpec) -> str:
    """A hash of the file `versions` and the `spec` of the source at `location`. It is part of the index format."""
    text = "\n".join([*sorted(versions), _describe_spec(location, spec)])
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=12).hexdigest()


def _describe_spec(location: str, spec: SourceSpec) -> str:
    """The spec's JSON without its kind, and without the queries of its URLs."""
    if spec is DEFAULT_SPEC:
        return ""

    def strip_query(reference: str) -> str:
        is_http = locations.is_http(location) or locations.is_http(reference)
        return reference.partition("?")[0].partition("#")[0] if is_http else reference

    return spec.map_references(strip_query).model_copy(update={"kind": DEFAULT_SPEC.kind}).to_json()


@dataclass(frozen=True, slots=True)
class Failure:
    """A location that could not be read. The sources at or below it are unknown, and must not be pruned."""

    location: str
    reason: str
    not_found: bool = False
    aliases: tuple[str, ...] = ()
    """Not empty if the failure is that of one source, so that the rest of the listing is complete."""

    @classmethod
    def from_error(cls, location: str, error: Exception, aliases: Iterable[str] = ()) -> Failure:
        aliases = tuple(map(strip_credentials, aliases))
        return cls(strip_credentials(location), format_error(error), is_not_found(error), aliases)


@dataclass(slots=True)
class Listing:
    sources: list[Source] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    truncated: bool = False
    """Whether STAC items may be missing although nothing failed, as when a server returns fewer than it reports."""

    @property
    def is_complete(self) -> bool:
        """Whether a source that is absent from the listing is known not to belong to it."""
        return not self.truncated and all(failure.aliases for failure in self.failures)
