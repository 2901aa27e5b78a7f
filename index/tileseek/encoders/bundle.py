"""Model bundles: a directory with both towers in ONNX, the tokenizer and a manifest."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from tileseek.checksums import CacheMode, cache_checksums, get_checksums
from tileseek.errors import ModelError
from tileseek.files import delete_path, path_exists, write_atomically

FORMAT = 2
MANIFEST = "manifest.json"
ID_PATTERN = "[0-9a-f]{32}"
TOKENIZER = "tokenizer.json"
HUBNESS = "hubness.npz"

Precision = Literal["fp32", "fp16", "int8"]
Tower = Literal["image", "text"]
LocalKind = Literal["tokens", "perspectives"]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    id: str = Field(pattern=f"^{ID_PATTERN}$")
    """A hash of the source weights, the architecture, the tokenizer and the preprocessing; not of precision."""
    model: str
    weights_sha256: str
    dimension: int
    image_size: int
    context_length: int
    local: LocalKind
    alpha: float = Field(ge=0, le=1)
    hubness: bool = False
    precisions: dict[Precision, dict[Tower, float]]
    """For each exported graph, its minimum cosine similarity to the torch model in the export check."""
    checksums: dict[str, str] = {}
    """The SHA-256 of every other file. Format 1 has none."""

    @property
    def variant_id(self) -> str:
        """Unlike `id`, this also distinguishes exports of one model that differ in alpha or precisions."""
        fields = json.dumps([self.id, self.alpha, sorted(self.precisions)])
        return hashlib.sha256(fields.encode()).hexdigest()[:32]

    @property
    def file_names(self) -> list[str]:
        """The bundle's files, except the manifest."""
        towers: tuple[Tower, ...] = ("image", "text")
        graphs = [get_graph_name(tower, precision) for precision in self.precisions for tower in towers]
        hubness = [HUBNESS] if self.hubness else []
        return [TOKENIZER, *hubness, *graphs, *(f"{graph}.data" for graph in graphs)]

    def write(self, directory: Path, checksums: dict[str, str] | None = None) -> Manifest:
        """Write the manifest in the current format. Without `checksums`, hash the files in `directory`."""
        checksums = checksums or get_checksums(directory, self.file_names, "off")
        manifest = self.model_copy(update={"format": FORMAT, "checksums": checksums})
        with write_atomically(directory / MANIFEST) as temporary_path:
            temporary_path.write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        return manifest


def get_graph_name(tower: Tower, precision: Precision) -> str:
    """Return the graph's file name. Its weights are in the file of that name plus `.data`."""
    return f"{tower}.{precision}.onnx"


def is_bundle(directory: Path) -> bool:
    return (directory / MANIFEST).is_file()


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    cached: bool = False
    """Whether this is a cached export. Its files are immutable, so copies may hard-link them."""
    checksum_cache_mode: CacheMode = "read"
    """`update` only for a directory that tileseek owns."""

    @classmethod
    def open(cls, directory: Path | str, checksum_cache_mode: CacheMode = "read") -> Self:
        directory = Path(directory)
        if not path_exists(directory / MANIFEST):
            raise ModelError(
                f"{directory} is not a bundle: it has no {MANIFEST}. Create one with `tileseek export`."
            )
        try:
            fields = json.loads((directory / MANIFEST).read_bytes())
            if fields["format"] > FORMAT:
                raise ModelError(
                    f"The bundle {directory} has format {fields['format']} and this tileseek reads up to "
                    f"{FORMAT}; upgrade tileseek."
                )
            bundle = cls(directory, Manifest.model_validate(fields), checksum_cache_mode=checksum_cache_mode)
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{directory / MANIFEST} is not a tileseek manifest: {error}") from error
        if missing := [name for name in bundle.files if not (directory / name).is_file()]:
            raise ModelError(f"The bundle {directory} lacks {', '.join(missing)}; copy or export it again.")
        return bundle

    @property
    def files(self) -> list[str]:
        return [MANIFEST, *self.manifest.file_names]

    def verify(self, names: Iterable[str] | None = None, *, use_cache: bool = True) -> None:
        """Raise `ModelError` if a file in `names` (default: all) differs from its checksum in the manifest."""
        expected = self.manifest.checksums
        if not expected:
            return
        cache_mode = self.checksum_cache_mode if use_cache else "off"
        try:
            actual = get_checksums(self.directory, names or self.manifest.file_names, cache_mode)
        except OSError as error:
            raise ModelError(f"Cannot read the bundle {self.directory}: {error}") from error
        if corrupt := [name for name, checksum in actual.items() if checksum != expected.get(name)]:
            raise ModelError(
                f"The bundle {self.directory} is damaged: the checksum of {', '.join(corrupt)} differs from the "
                "manifest. Copy or export it again; in an index, `tileseek migrate --model MODEL` with the same "
                "model restores it without encoding."
            )

    def copy_to(self, directory: Path, precisions: Collection[Precision] | None = None) -> Bundle:
        """Verify the files of `precisions` (default: all) and copy them to `directory`, replacing its content."""
        selected_precisions = {
            name: cosines
            for name, cosines in self.manifest.precisions.items()
            if name in (precisions or [name])
        }
        manifest = self.manifest.model_copy(update={"precisions": selected_precisions})
        self.verify(manifest.file_names, use_cache=self.cached)
        checksums = {name: value for name, value in manifest.checksums.items() if name in manifest.file_names}
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            for name in manifest.file_names:
                (_link_or_copy if self.cached else shutil.copyfile)(
                    self.directory / name, temporary_path / name
                )
            manifest = manifest.write(temporary_path, checksums)
            delete_path(directory)
        # Creating or deleting a hard link changes the ctime of both names.
        for linked_directory in (directory, self.directory) if self.cached else (directory,):
            cache_checksums(linked_directory, manifest.checksums)
        return Bundle(directory, manifest)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(source, target)
