import numpy as np
import pytest
from PIL import Image

from tileseek.errors import InvalidRequestError
from tileseek_train.commands.regions import write_region_preview


def test_the_preview_shows_each_image_beside_its_regions(synthetic_dataset, tiny_run, tmp_path):
    def write_preview():
        options = {"model": str(tiny_run), "config_file": None, "device": "cpu", "skip_missing": False}
        write_region_preview(
            synthetic_dataset.caption_file,
            synthetic_dataset.image_directory,
            tmp_path / "sheet.png",
            2,
            **options,
        )

    write_preview()
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    image, region = sheet[20:84, :64], sheet[20:84, 66:130]
    assert ((region == image) | (region == 0)).all()
    assert 0 < region.any(axis=-1).mean() < 1
    with pytest.raises(InvalidRequestError, match="does not exist yet"):
        write_preview()
