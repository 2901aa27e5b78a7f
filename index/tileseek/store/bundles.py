"""The bundles inside an index or a published copy."""

from contextlib import suppress
from pathlib import Path

from tileseek.checksums import CacheMode
from tileseek.encoders.bundle import MANIFEST, Bundle, Manifest
from tileseek.errors import ModelError, StoreError
from tileseek.files import delete_partials
from tileseek.store.layout import BUNDLES


def open_installed_bundle(index_directory: Path, name: str, cache_mode: CacheMode) -> Bundle:
    bundle = Bundle.open(index_directory / BUNDLES / name, cache_mode)
    if name not in (bundle.manifest.id, bundle.manifest.variant_id):
        raise StoreError(f"{bundle.directory} contains another model than the one that encoded the index.")
    return bundle


def install_bundle(index_directory: Path, bundle: Bundle) -> str:
    """Copy `bundle` into the index, unless an intact copy is there. Return the name of its directory.

    The name is the model's id, or its variant id if another export of that model has the name. The caller must be
    the only installer.
    """
    manifest, directory = bundle.manifest, index_directory / BUNDLES
    name = manifest.variant_id
    if not (directory / name).exists() and _read_variant_id(directory / manifest.id) in (None, name):
        name = manifest.id
    with suppress(ModelError):
        installed = Bundle.open(directory / name, "update")
        installed.verify()
        if installed.manifest.checksums:
            return name
    delete_partials(directory / name)
    bundle.copy_to(directory / name)
    return name


def _read_variant_id(bundle_directory: Path) -> str | None:
    """None if there is no valid manifest."""
    try:
        return Manifest.model_validate_json((bundle_directory / MANIFEST).read_bytes()).variant_id
    except FileNotFoundError, ValueError:
        return None
