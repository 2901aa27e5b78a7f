"""The demo's imagery, searched with OpenAI's CLIP."""

import pytest
import shapely

from tileseek import Index, update_index
from tileseek_service import demo

EXPECTED_REGIONS = {
    "a sandy desert": shapely.box(-10, 15, 55, 32),  # The Sahara and Arabia
    "tropical rainforest": shapely.box(-75, -10, -50, 5)
    | shapely.box(12, -5, 30, 5),  # The Amazon and the Congo
    "large lakes": shapely.box(-92, 42, -77, 49) | shapely.box(29, -10, 36, 1),  # Both sets of Great Lakes
}


@pytest.fixture(scope="module")
def index(real_data, clip_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    report = update_index(
        directory / "index", demo.install_imagery(directory), bundle=clip_bundle, **demo.TILING
    )
    assert report.tiles == 30 * 15
    with Index.open(directory / "index") as index:
        yield index


@pytest.mark.parametrize("query", EXPECTED_REGIONS)
def test_top_hit_intersects_the_expected_region(index, query):
    assert shapely.box(*index.search_text(query)[0].bbox).intersection(EXPECTED_REGIONS[query]).area > 10
