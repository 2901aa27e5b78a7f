import pytest

from tests.support.archives import write_archive
from tileseek import update_index


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"))


@pytest.fixture
def archive(tmp_path):
    """A directory with four images, 0.png to 3.png."""
    write_archive(tmp_path / "archive", 4)
    return tmp_path / "archive"


@pytest.fixture
def index_directory(tmp_path, archive, tiny_bundle):
    """The directory of an index of `archive`."""
    update_index(
        tmp_path / "index", archive, bundle=tiny_bundle, captions=["a harbour", "a forest", "a road"]
    )
    return tmp_path / "index"
