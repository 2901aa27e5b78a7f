import csv
import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support.training import TILESEEK_WITHOUT_TORCH
from tileseek.errors import DataError, InvalidRequestError
from tileseek_train.commands.audit import audit_dataset

UNSAFE_CAPTION = '=1+1 <script>alert("x")</script> $pairs \ud800'


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Similar textures. Four held-out images duplicate a training image."""
    directory, rng = tmp_path_factory.mktemp("audit"), np.random.default_rng(0)
    textures = [
        Image.fromarray(rng.integers(0, 256, (160, 160, 3), np.uint8)).filter(ImageFilter.GaussianBlur(1.5))
        for _ in range(12)
    ]
    train = [texture.crop((0, 0, 128, 128)) for texture in textures[:8]] + [
        Image.new("RGB", (128, 128), "blue")
    ]
    images = {f"train-{number}.png": image for number, image in enumerate(train)} | {
        "test-turned.jpg": train[1].rotate(90).transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((100, 100)),
        "val-shifted.png": textures[2].crop((20, 12, 148, 140)),
        "test-blank.png": train[8],
        "test-other-blank.png": Image.new("RGB", (128, 128), "white"),
        "test-<b>new.png": textures[9],
        "val-new.png": textures[10],
    }
    for name, image in images.items():
        image.save(directory / name)
    for name in ("test-copy.png", "train-copy.png"):
        shutil.copy(directory / "train-0.png", directory / name)
    records = [
        {
            "filename": name,
            "split": name.partition("-")[0],
            "captions": [f"ground {name}", UNSAFE_CAPTION, UNSAFE_CAPTION],
        }
        for name in sorted(path.name for path in directory.iterdir())
    ]
    (directory / "captions.json").write_text(json.dumps(records))
    return directory


def read_csv_rows(file):
    with file.open(encoding="utf-8-sig", newline="") as table:
        return list(csv.DictReader(table))


def test_audit_command_runs_on_a_bundle_without_torch(dataset_directory, tiny_bundle, tmp_path):
    options = [
        "--data",
        dataset_directory / "captions.json",
        "--images",
        dataset_directory,
        "--out",
        tmp_path,
    ]
    command = [*TILESEEK_WITHOUT_TORCH, "audit", tiny_bundle.directory, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Ranked 34 pairs, and found 5 duplicates" in result.stdout, result.stderr

    assert {(row["image"], row["other_image"]) for row in read_csv_rows(tmp_path / "duplicates.csv")} == {
        ("test-copy.png", "train-0.png"),
        ("test-copy.png", "train-copy.png"),
        ("test-turned.jpg", "train-1.png"),
        ("val-shifted.png", "train-2.png"),
        ("test-blank.png", "train-8.png"),
    }
    pairs = read_csv_rows(tmp_path / "pairs.csv")
    assert [float(row["fit"]) for row in pairs] == sorted(float(row["fit"]) for row in pairs)
    assert sum(row["caption"].startswith("'=1+1") for row in pairs) == 17

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "index.html").read_text(encoding="utf-8-sig"))
    assert (tags.count("img"), tags.count("script")) == (34 + 2 * 5, 0)
    assert {"test-<b>new.png · test", UNSAFE_CAPTION[:-1] + "\ufffd"} <= set(texts)


def test_invalid_arguments_write_no_files(dataset_directory, tiny_bundle, tmp_path):
    model, caption_file = str(tiny_bundle.directory), tmp_path / "few.json"
    caption_file.write_text(json.dumps(json.loads((dataset_directory / "captions.json").read_text())[:3]))
    with pytest.raises(DataError, match="needs 10 images"):
        audit_dataset(model, caption_file, dataset_directory, tmp_path / "report")
    with pytest.raises(InvalidRequestError, match="not an empty"):
        audit_dataset(model, dataset_directory / "captions.json", dataset_directory, tmp_path)
    assert list(tmp_path.iterdir()) == [caption_file]
