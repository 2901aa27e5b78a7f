"""A synthetic dataset that the tiny model can learn: a colored square on a colored background."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

COLORS = {
    "red": (200, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 60, 200),
    "white": (235, 235, 235),
    "black": (25, 25, 25),
}


@pytest.fixture(scope="package", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILESEEK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """20 color combinations, each with two training images, one validation image and one test image."""
    directory, rng, records = tmp_path_factory.mktemp("synthetic"), np.random.default_rng(0), []
    (directory / "images").mkdir()
    for background, foreground, (number, split) in product(
        COLORS, COLORS, enumerate(["train", "train", "val", "test"])
    ):
        if background != foreground:
            pixels = np.full((64, 64, 3), COLORS[background], float)
            x, y = rng.integers(8, 24, 2)
            pixels[y : y + 32, x : x + 32] = COLORS[foreground]
            name = f"{background}-{foreground}{number}.png"
            noisy = (pixels + rng.normal(0, 8, pixels.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(directory / "images" / name)
            captions = [
                f"a {foreground} roof in a {background} field",
                f"{foreground} building, and {background} land all around it",
            ]
            records.append(
                {"filename": name, "split": split, "sentences": [{"raw": text} for text in captions]}
            )
    (directory / "captions.json").write_text(json.dumps({"images": records}))
    return SimpleNamespace(
        caption_file=directory / "captions.json", image_directory=directory / "images", records=records
    )


@pytest.fixture(scope="session")
def train_tiny_model(synthetic_dataset, tiny_run):
    """A function that trains the tiny model on `synthetic_dataset`."""

    def train_tiny_model(
        method,
        output_directory,
        *,
        resume=False,
        model=tiny_run,
        caption_file=synthetic_dataset.caption_file,
        device="cpu",
        **settings,
    ):
        from tileseek_train.commands.train import train_model

        settings = {"epochs": 2, "batch_size": 20, "learning_rate": 5e-4, "precision": "fp32"} | settings
        if method == "trisim":
            settings = {"refiner": {"hidden": 128}} | settings
        if method == "mps-clip":  # On a GPU the default proposer is SAM, which would be downloaded.
            settings = {"regions": {"proposer": "clip"}} | settings
        return train_model(
            method,
            caption_file,
            synthetic_dataset.image_directory,
            output_directory,
            model=str(model),
            overrides=settings,
            resume=resume,
            device=device,
        )

    return train_tiny_model
