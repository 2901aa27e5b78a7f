"""Writes `format_1.tar.xz`: an index, a published copy, a bundle and a run in the formats of commit 6614800.

The archive is committed, and is never regenerated with newer code. To reproduce it, run from this repository's root:

    PYTHONPATH=OLD/index:OLD/training:OLD/service:. python tests/data/generate_format_1.py

where OLD is a checkout of that commit. The imagery is generated, and the model has random weights.
"""

import json
import os
import shutil
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image
from tileseek_train.evaluation.evaluate import evaluate
from tileseek_train.loop.train import train

from tests.support.remote_server import RemoteServer
from tileseek import Index, migrate_index, publish_index, remove_sources, update_index
from tileseek.store import bases
from tileseek_train.export.exporter import export
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.loading import save_model
from tileseek_train.models.spec import ModelSpec
from tileseek_train.models.weights import locate

BASE, HOST = Path("/srv/format-1"), "imagery.example"
BACKBONE = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 16, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
}


def write_image(name, seed, size=48, band=None):
    path = BASE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(20, 235, (size // 16, size // 16, 3), np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((size, size), Image.Resampling.NEAREST))
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
    else:
        data = pixels.transpose(2, 0, 1) if band is None else pixels[None, ..., band].astype(np.uint16) * 20
        profile = {
            "crs": "EPSG:4326",
            "transform": rasterio.Affine(0.001, 0, seed, 0, -0.001, 50),
            "compress": "deflate",
        }
        with rasterio.open(path, "w", "GTiff", size, size, len(data), dtype=data.dtype, **profile) as dataset:
            dataset.write(data)
    os.utime(path, (1_700_000_000 + seed,) * 2)


def write_text(name, text):
    (BASE / name).parent.mkdir(parents=True, exist_ok=True)
    (BASE / name).write_text(text)
    os.utime(BASE / name, (1_700_000_000,) * 2)


def create_item(item_id, href):
    properties, assets = {"datetime": "2021-06-01T10:00:00Z"}, {"visual": {"href": href}}
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": item_id,
        "collection": "c",
        "properties": properties,
        "assets": assets,
    }


def write_models(directory):
    torch.manual_seed(0)
    model = DualEncoder(ModelSpec(backbone=BACKBONE, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25)))
    embedding = model.clip.token_embedding.weight.data
    embedding[:] = embedding[torch.arange(len(embedding)) % 97]  # Periodic, so that it compresses.
    save_model(model, directory / "initial")
    export(locate(str(directory / "initial")), directory / "bundle", ["fp32"])
    records = []
    for number, split in enumerate(["train"] * 8 + ["val"] * 4 + ["test"] * 12):
        write_image(f"dataset/{number}.png", 100 + number)
        records.append(
            {"filename": f"{number}.png", "split": split, "sentences": [{"raw": f"field number {number}"}]}
        )
    write_text("dataset/captions.json", json.dumps({"images": records}))
    dataset = (BASE / "dataset/captions.json", BASE / "dataset")
    overrides = {"epochs": 1, "batch_size": 4, "precision": "fp32"}
    train(
        "combined",
        *dataset,
        BASE / "run",
        model=str(directory / "initial"),
        overrides=overrides,
        device="cpu",
    )
    export(locate(str(BASE / "run")), BASE / "bundle", ["fp32"])
    return {
        str(alpha): recall.mr for alpha, recall in evaluate(str(BASE / "run"), *dataset, device="cpu").items()
    }


def write_index(server, first_bundle):
    for seed, name in enumerate(
        ["plain.png", "world.png", "removed.png", "before/a.png", "before/b.png", "stac/visual.tif"]
    ):
        write_image(f"archive/{name}", seed)
    write_text("archive/world.pgw", "0.01\n0\n0\n-0.01\n10.005\n49.995\n")
    for band, number in enumerate((4, 3, 2)):
        write_image(f"archive/scene/L8_B{number}.tif", 10, band=band)
    write_text("archive/stac/item.json", json.dumps(create_item("local", "visual.tif")))
    write_image("mosaic/large.png", 11, size=400)
    write_image("linked/c.png", 12)
    (BASE / "link").symlink_to("linked")
    for seed, name in enumerate(
        [
            "signed.tif",
            "password.tif",
            "removed.tif",
            "get/1",
            "get/2",
            "s0.tif",
            "s1.tif",
            "s2.tif",
            "s3.tif",
        ],
        20,
    ):
        write_image(f"www/{name}", seed)
    items = [create_item(f"item-{n}", f"http://{HOST}/s{n}.tif?sv=1&sig=SECRET-asset") for n in range(3)]
    items += [
        create_item(name, f"http://{HOST}/s3.tif") | {"collection": name} for name in ("paged", "single")
    ]
    server.configure(items=items)

    index, url = BASE / "index", f"http://{HOST}"
    remote = [
        f"{url}/signed.tif?sv=1&sig=SECRET-old",
        f"http://user:SECRET-old@{HOST}/password.tif",
        f"{url}/removed.tif?token=SECRET-removed",
        f"{url}/get?id=1",
        f"{url}/get?id=2",
        f"{url}/v1/search?ids=item-0,item-1",
        f"{url}/v1/collections/paged",
        f"{url}/v1/collections/single/items/single",
    ]
    update_index(
        index,
        [BASE / "archive", BASE / "linked", *remote],
        bundle=first_bundle,
        captions=["a road", "a lake"],
    )
    update_index(index, BASE / "mosaic", tile_size=16, overlap=0, scales=[1])
    migrate_index(index, BASE / "bundle")
    # Each of these steps made duplicates.
    (BASE / "archive/before").rename(BASE / "archive/after")
    renewed = [f"{url}/signed.tif?sv=1&sig=SECRET-new", f"http://user:SECRET-new@{HOST}/password.tif"]
    assert not update_index(index, [BASE / "link", *renewed, f"{url}/v1/search?ids=item-1,item-2"]).failed
    remove_sources(index, [BASE / "archive/removed.png", remote[2]])
    publish_index(index, BASE / "published")
    with Index.open(index) as opened:
        hits = opened.search_text("a harbour", 1000, exact=True, distinct=False)
        return [{"id": hit.id, "source": hit.source, "score": hit.score} for hit in hits]


def main():
    BASE.mkdir()
    bases.FLAT_UP_TO = 100  # So that the tiles get a compressed index, and the captions a flat one.
    with tempfile.TemporaryDirectory() as name, closing(RemoteServer(BASE / "www", Path(name))) as server:
        os.environ |= {
            "http_proxy": server.url,
            "no_proxy": "",
            "NO_PROXY": "",
            "TILESEEK_CACHE": f"{name}/cache",
        }
        expected = {"recall": write_models(Path(name)), "hits": write_index(server, Path(name, "bundle"))}
        expected["items"] = json.loads(Path(name, "config.json").read_text())["items"]
    write_text("expected.json", json.dumps(expected))
    shutil.rmtree(BASE / "run/tensorboard", ignore_errors=True)
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz"), "w:xz", preset=9) as archive:
        # The tokenizer is open_clip's vocabulary, so the tests restore it instead.
        archive.add(
            BASE, ".", filter=lambda member: None if member.name.endswith("tokenizer.json") else member
        )
    shutil.rmtree(BASE)


if __name__ == "__main__":
    main()
