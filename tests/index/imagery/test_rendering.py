import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from tests.support.imagery import (
    compute_min_correlation,
    create_landscape,
    open_test_scene,
    read_full_image,
    read_tiles,
    to_planes,
    write_raster,
)
from tileseek.errors import ImageError

IMAGE = create_landscape()
RED, GREEN, BLUE = to_planes(IMAGE).astype(np.uint16) * 20
EXTRA_BAND = create_landscape(seed=1)[..., 0].astype(np.uint16) * 20
GRAY_IMAGE = np.stack([IMAGE[..., 0]] * 3, axis=-1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.JPG", "L"), ("a.jpg", "CMYK"), ("a.webp", "RGB"), ("a.bmp", "RGB")]
    + [("a.png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
)
def test_8_bit_images_match_pillow(tmp_path, name, mode):
    Image.fromarray(IMAGE).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(read_full_image(tmp_path), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK"])
def test_8_bit_tiffs_match_pillow(tmp_path, mode):
    image = Image.fromarray(IMAGE).convert(mode)
    image.save(tmp_path / "a.tif")
    np.testing.assert_allclose(read_full_image(tmp_path), image.convert("RGB"), atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(create_landscape(40, 64)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(read_full_image(tmp_path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("bands", "profile"),
    [
        pytest.param([RED, GREEN, BLUE], {}, id="three untagged"),
        pytest.param([RED, GREEN, BLUE], {"driver": "PNG"}, id="16-bit png"),
        pytest.param([RED, GREEN, BLUE], {"driver": "JP2OpenJPEG", "quality": 100}, id="jpeg 2000"),
        pytest.param([BLUE, GREEN, RED, EXTRA_BAND], {}, id="blue first"),
        pytest.param([RED, GREEN, BLUE, EXTRA_BAND], {"photometric": "RGB"}, id="tagged"),
        pytest.param(
            [BLUE + 4000, GREEN + 2000, RED, EXTRA_BAND], {"photometric": "RGB"}, id="incorrect tags"
        ),
        pytest.param([RED + 700, GREEN, BLUE - 500, EXTRA_BAND], {"photometric": "RGB"}, id="red ground"),
        pytest.param([RED, GREEN + 2000, BLUE + 4000, EXTRA_BAND], {}, id="untagged with hazy third"),
        pytest.param([EXTRA_BAND, RED, BLUE, GREEN], {"names": ("NIR", "Red", "Blue", "Green")}, id="named"),
        pytest.param([BLUE, GREEN, RED], {"names": ("B02", "B03", "B04")}, id="numbered"),
        pytest.param(
            [EXTRA_BAND, BLUE, GREEN, RED], {"names": ("SR_B1", "SR_B2", "SR_B3", "SR_B4")}, id="landsat 8"
        ),
        pytest.param(
            [BLUE, GREEN, RED, EXTRA_BAND, EXTRA_BAND, EXTRA_BAND],
            {"names": [f"B{n}" for n in (1, 2, 3, 4, 5, 7)]},
            id="landsat 7",
        ),
        pytest.param(
            [RED, GREEN, BLUE, EXTRA_BAND],
            {"names": [f"Band {n}" for n in (1, 2, 3, 4)], "photometric": "RGB"},
            id="band n",
        ),
        pytest.param(
            [EXTRA_BAND, BLUE, GREEN, EXTRA_BAND, RED, EXTRA_BAND, EXTRA_BAND, EXTRA_BAND], {}, id="worldview"
        ),
        pytest.param([EXTRA_BAND, BLUE, GREEN, RED, *[EXTRA_BAND] * 9], {}, id="sentinel-2 stack"),
    ],
)
def test_bands_are_selected_in_rgb_order(tmp_path, bands, profile):
    path = write_raster(tmp_path / "a.img", np.stack(bands), **({"driver": "GTiff"} | profile))
    assert compute_min_correlation(read_full_image(path), IMAGE) > 0.98


def test_wavelengths_select_the_bands(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.stack([EXTRA_BAND, GREEN, EXTRA_BAND, BLUE, RED]))
    with rasterio.open(path, "r+") as dataset:
        for band, wavelength in enumerate((0.4, 0.56, 0.86, 0.48, 0.66), 1):
            dataset.update_tags(band, wavelength=wavelength)
    assert compute_min_correlation(read_full_image(path), IMAGE) > 0.98


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [("int16", 20, -700), ("int32", 1e4, 0), ("uint32", 3, 2e9), ("float32", 1e-3, 0), ("float64", 1e-9, 0)],
)
def test_every_dtype_is_stretched_to_the_full_range(tmp_path, dtype, gain, offset):
    pixels = read_full_image(
        write_raster(tmp_path / "a.tif", (to_planes(IMAGE) * float(gain) + offset).astype(dtype))
    )
    assert compute_min_correlation(pixels, IMAGE) > 0.98
    assert (pixels.min(), pixels.max()) == (0, 255)


def test_8_bit_values_in_a_wider_dtype_render_the_same(tmp_path):
    assert (
        compute_min_correlation(
            read_full_image(write_raster(tmp_path / "a.tif", to_planes(IMAGE).astype(np.float32))), IMAGE
        )
        > 0.99
    )


def test_near_infrared_tagged_as_alpha_masks_nothing(tmp_path):
    infrared = create_landscape(seed=1)[..., 0]
    infrared[:50] = 0
    path = write_raster(
        tmp_path / "a.tif", np.stack([*to_planes(IMAGE), infrared]), photometric="RGB", alpha="YES"
    )
    np.testing.assert_array_equal(read_full_image(path), IMAGE)


@pytest.mark.parametrize("kind", ["decibels", "power", "complex64", "complex_int16"])
def test_radar_is_rendered_as_grayscale_backscatter(tmp_path, kind):
    decibels = IMAGE[..., 0] / 6 - 30
    phase = np.exp(1j * np.random.default_rng(0).uniform(0, 6.28, decibels.shape))
    if kind == "decibels":
        path = write_raster(
            tmp_path / "a.tif", np.stack([decibels, -EXTRA_BAND.astype(float) / 200, decibels])
        )
    elif kind == "power":
        path = write_raster(tmp_path / "a.tif", 10 ** (decibels / 10))
    else:
        path = write_raster(
            tmp_path / "a.tif", (1000 * 10 ** (decibels / 20) * phase).astype(np.complex64), dtype=kind
        )
    pixels = read_full_image(path)
    assert compute_min_correlation(pixels, GRAY_IMAGE) > 0.97
    assert 80 < np.median(pixels) < 170


def test_stretch_is_per_scene_not_per_tile(tmp_path):
    data = np.concatenate([RED // 10 + 500, RED // 10 + 5000], axis=1)
    dark, bright = read_tiles(write_raster(tmp_path / "a.tif", data), tile_size=96, overlap=0, scales=(1,))
    assert dark.pixels.max() < 100 < 200 < bright.pixels.min()


def test_options_override_bands_and_stretch(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.stack([EXTRA_BAND, RED, GREEN, BLUE]))
    np.testing.assert_array_equal(read_full_image(path, bands=(2, 3, 4), stretch="0,5100"), IMAGE)
    np.testing.assert_allclose(
        read_full_image(path, bands=(2,), stretch="none")[..., 1], RED / 257, atol=0.51
    )
    assert np.mean(read_full_image(path, stretch="10%,75%") == 255) == pytest.approx(0.25, abs=0.01)
    with open_test_scene(path, bands=(2, 3, 4)) as scene:
        assert "2,3,4 as asked" in scene.rendering.reason
    with pytest.raises(ImageError, match="band 5 was requested, but the image has 4"):
        open_test_scene(path, bands=(5, 1, 2))


def test_palette_is_applied(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.array([[1, 2], [2, 0]], dtype=np.uint8), nodata=0)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {0: (9, 9, 9), 1: (0, 128, 0), 2: (0, 0, 255)})
    assert read_full_image(path).tolist() == [[[0, 128, 0], [0, 0, 255]], [[0, 0, 255], [0, 0, 0]]]
