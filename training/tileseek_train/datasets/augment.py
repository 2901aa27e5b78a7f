"""Image augmentation. It uses the sample's own random generator, whereas torchvision uses the global one."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from pydantic import Field

from tileseek.types import Pixels
from tileseek_train.runtime.config import StrictModel

_BICUBIC = Image.Resampling.BICUBIC
_MAX_LOG_ASPECT_RATIO = math.log(4 / 3)


def _apply_affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


# RandAugment operations, for `level` in [-1, 1]. None changes the hue, because captions often name colors.
_OPERATIONS: tuple[Callable[[Image.Image, float], Image.Image], ...] = (
    lambda image, level: image,
    lambda image, level: ImageOps.autocontrast(image),
    lambda image, level: ImageOps.equalize(image),
    lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
    lambda image, level: _apply_affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    lambda image, level: _apply_affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    lambda image, level: _apply_affine(image, 1, 0, 0.45 * level * image.width, 0, 1, 0),
    lambda image, level: _apply_affine(image, 1, 0, 0, 0, 1, 0.45 * level * image.height),
    lambda image, level: image.rotate(30 * level, Image.Resampling.BILINEAR),
)


class Augmentation(StrictModel):
    crop: float = Field(0.9, gt=0, le=1)
    """The minimum area fraction of the random crop."""
    flip: bool = True
    turn: bool = True
    """Whether to rotate by a random multiple of 90°."""
    operations: int = Field(0, ge=0)
    magnitude: int = Field(7, ge=0, le=30)

    def __call__(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        image, size = Image.fromarray(pixels), len(pixels)
        if self.crop < 1:
            area = rng.uniform(self.crop, 1)
            limit = min(_MAX_LOG_ASPECT_RATIO, -math.log(area))
            aspect_ratio = math.exp(rng.uniform(-limit, limit))
            crop_size = np.minimum(size * np.sqrt([area * aspect_ratio, area / aspect_ratio]), size)
            offset = rng.uniform(0, size - crop_size)
            image = image.resize(image.size, _BICUBIC, (*offset, *np.minimum(offset + crop_size, size)))
        for index in rng.integers(len(_OPERATIONS), size=self.operations):
            image = _OPERATIONS[index](image, rng.choice((-1, 1)) * self.magnitude / 30)
        augmented = np.asarray(image)
        if self.flip and rng.random() < 0.5:
            augmented = augmented[:, ::-1]
        return np.rot90(augmented, int(rng.integers(4))) if self.turn else augmented
