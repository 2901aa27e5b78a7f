"""`tileseek regions`: a contact sheet of training images and their MPS-CLIP regions."""

from pathlib import Path

from PIL import Image, ImageDraw

from tileseek.checksums import compute_sha256
from tileseek.errors import InvalidRequestError
from tileseek.files import write_atomically
from tileseek.hardware import Device
from tileseek.imagery.whole_image import read_image
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.methods.mps_clip.method import MpsClipSettings
from tileseek_train.methods.mps_clip.regions import RegionProposer
from tileseek_train.models.loading import load_model
from tileseek_train.models.weights import resolve_initial_weights
from tileseek_train.runtime.device import DeviceConfig

_MAX_REGIONS = 5
_LABEL_HEIGHT = 20


def write_region_preview(
    caption_file: Path,
    image_directory: Path,
    output_file: Path,
    image_count: int,
    *,
    model: str | None,
    config_file: Path | None,
    device: Device,
    skip_missing: bool,
) -> None:
    if output_file.exists() or output_file.suffix.lower() != ".png":
        raise InvalidRequestError(f"--out must be a .png file that does not exist yet; got {output_file}.")
    settings = MpsClipSettings.from_config(config_file, {})
    examples = CaptionDataset(caption_file, image_directory, skip_missing=skip_missing).get_split("train")
    examples = sorted(examples, key=lambda example: example.digest)[:image_count]
    device_config = DeviceConfig.configure(device, settings.precision)
    weights = resolve_initial_weights(model)
    initial_model = load_model(weights).to(device_config.device)
    regions = RegionProposer(
        initial_model, compute_sha256(weights.file), settings.keywords, settings.regions, device_config
    )
    regions.populate_cache(examples)

    width, height = initial_model.image_size + 2, initial_model.image_size + _LABEL_HEIGHT
    sheet = Image.new("RGB", ((1 + _MAX_REGIONS) * width, len(examples) * height), "white")
    for row, example in enumerate(examples):
        pixels = read_image(example.file, initial_model.image_size)
        words = regions.get_example_keywords(example)
        labeled_regions = [
            (word, regions.extract_region(pixels, example, word)) for word in words[:_MAX_REGIONS]
        ]
        for column, (label, cell) in enumerate([(example.file.name, pixels), *labeled_regions]):
            ImageDraw.Draw(sheet).text((column * width, row * height + 3), label, "black", font_size=14)
            sheet.paste(Image.fromarray(cell), (column * width, row * height + _LABEL_HEIGHT))
    with write_atomically(output_file) as temporary_path:
        sheet.save(temporary_path, "PNG")
