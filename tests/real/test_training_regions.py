"""MPS-CLIP's regions, with the real weights of CLIP and Segment Anything."""

import numpy as np
import pytest
from PIL import Image

from tileseek.imagery.whole_image import read_image
from tileseek_train.datasets.pairs import Example
from tileseek_train.methods.mps_clip.keywords import KeywordSettings
from tileseek_train.methods.mps_clip.regions import RegionProposer, RegionSettings
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_weights
from tileseek_train.runtime.device import DeviceConfig


@pytest.mark.parametrize("proposer", ["clip", pytest.param("sam", marks=pytest.mark.slow)])
def test_region_covers_the_object_that_its_keyword_names(proposer, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TILESEEK_CACHE", str(tmp_path))
    forest, cars = (
        read_image(real_data / "rsicd/test" / name, 224) for name in ("forest_54.jpg", "parking_380.jpg")
    )
    pixels = np.concatenate([forest[:, :112], cars[:, 112:]], axis=1)
    Image.fromarray(pixels).save(tmp_path / "halves.png")
    example = Example(tmp_path / "halves.png", "halves", ("many cars are parked beside a forest",))

    settings, device_config = RegionSettings(proposer=proposer), DeviceConfig.configure("cpu", "auto")
    regions = RegionProposer(
        load_model(resolve_weights("clip")), "clip", KeywordSettings(), settings, device_config
    )
    regions.populate_cache([example])
    for keyword, half in [("forest", slice(112)), ("cars", slice(112, None))]:
        mask = regions.extract_region(pixels, example, keyword).any(axis=-1)
        assert mask[:, half].sum() > 0.8 * mask.sum()
        assert mask[:, half].mean() > 0.2
