"""Synthetic inputs for calibrating and verifying an export without a dataset."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from tileseek.captions.builtin import read_scene_descriptions

_SHAPE_COUNT = 1200


def generate_sample_images(count: int, size: int, seed: int) -> NDArray[np.uint8]:
    """Return (count, size, size, 3) images of overlapping shapes. Power-law sizes give natural image statistics."""
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(count):
        background = rng.normal(rng.uniform(50, 190), 20, 3)
        contrast = rng.uniform(5, 60)
        min_radius = rng.uniform(1, 12)
        canvas = Image.new("RGB", (3 * size, 3 * size), tuple(np.clip(background, 0, 255).astype(int)))
        draw = ImageDraw.Draw(canvas)
        for radius in np.sort(min_radius * size / 224 / np.sqrt(rng.uniform(0.002, 1, _SHAPE_COUNT)))[::-1]:
            center, half_size = rng.uniform(size / 2, 2.5 * size, 2), radius * rng.uniform(0.2, 1.5, 2)
            color = np.clip(background + rng.normal(0, contrast) + rng.normal(0, contrast / 3, 3), 0, 255)
            draw_shape = draw.ellipse if rng.random() < 0.4 else draw.rectangle
            draw_shape([*(center - half_size), *(center + half_size)], fill=tuple(color.astype(int)))
        rotated = canvas.rotate(rng.uniform(0, 90))
        box = (size / 2, size / 2, 2.5 * size, 2.5 * size)
        images.append(np.asarray(rotated.resize((size, size), Image.Resampling.BICUBIC, box)))
    return np.stack(images)


def generate_sample_texts(count: int, seed: int) -> list[str]:
    """Return `count` texts of 1 to 24 words, cut from concatenated scene descriptions."""
    rng = np.random.default_rng(seed)
    descriptions = read_scene_descriptions()
    texts = []
    for _ in range(count):
        words = " . ".join(descriptions[i] for i in rng.choice(len(descriptions), 3)).split()
        texts.append(" ".join(words[: rng.integers(1, 25)]))
    return texts
