"""The Python API, from files to hits."""

import itertools
import json

import numpy as np
import pytest
import shapely
import torch
from PIL import Image

from tests.support.archives import write_image
from tileseek import Index, to_geojson, update_index
from tileseek.captions.builtin import read_scene_descriptions
from tileseek.encoders.tokenizer import Tokenizer, pad_token_ids
from tileseek.errors import InvalidRequestError, NotFoundError, StoreError
from tileseek.imagery.whole_image import read_image
from tileseek_train.models.loading import load_model
from tileseek_train.models.vocabulary import build_tokenizer_json
from tileseek_train.models.weights import resolve_weights


@pytest.fixture(scope="module")
def scene_index(tmp_path_factory, tiny_bundle):
    """An index of one 400 × 300 scene at 0.01° a pixel, with its north-west corner at 10° E, 50° N."""
    directory = tmp_path_factory.mktemp("scene")
    image = write_image(directory / "maps" / "scene.png", 0, (400, 300))
    image.with_suffix(".pgw").write_text("0.01\n0\n0\n-0.01\n10.005\n49.995\n")
    update_index(directory / "index", image.parent, bundle=tiny_bundle, tile_size=64, overlap=0.5)
    with Index.open(directory / "index") as index:
        yield index, Image.open(image)


def test_scores_match_the_torch_model(index_directory, archive, tiny_run):
    model = load_model(resolve_weights(str(tiny_run)))
    ids = pad_token_ids([Tokenizer(build_tokenizer_json(), 77)("a harbour").ids])
    with torch.no_grad():
        (vector,), (patches,) = model.encode_images(torch.tensor(read_image(archive / "2.png", 64)[None]))
        (text,), (words,) = model.encode_texts(torch.tensor(ids))

    def compute_local_score(tokens, rank, query_tokens):
        _, values, directions = torch.linalg.svd(tokens, full_matrices=False)
        return float(
            ((values[:, None] * directions)[:rank] @ query_tokens.T).norm()
            / (len(tokens) * len(query_tokens)) ** 0.5
        )

    with Index.open(index_directory, precision="fp32") as index:
        tile = next(hit for hit in index.search_text("a harbour") if hit.source == "archive/2.png")
        caption = next(hit for hit in index.search_image(archive / "2.png") if hit.text == "a harbour")
    for hit, expected in (
        (tile, compute_local_score(patches, 1, words)),
        (caption, compute_local_score(words, 2, patches)),
    ):
        assert hit.global_score == pytest.approx(float(vector @ text), abs=5e-3)
        assert hit.local_score == pytest.approx(expected, abs=3e-3)
        assert hit.score == pytest.approx(0.9 * hit.global_score + 0.1 * hit.local_score + hit.bias, abs=1e-6)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_image_finds_itself_for_every_input_type_and_precision(index_directory, archive, precision):
    path = archive / "1.png"
    with Index.open(index_directory, precision=precision) as index:
        for image in (path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))):
            top_hit = index.search_image(image, 1, target="tiles")[0]
            assert (top_hit.source, top_hit.window, top_hit.bbox) == ("archive/1.png", (0, 0, 96, 96), None)
            assert top_hit.global_score > 0.999


def test_built_in_descriptions_are_the_default_captions(scene_index):
    index, image = scene_index
    hits = index.search_image(image, 1000)
    assert sorted(hit.text for hit in hits) == sorted(read_scene_descriptions())
    assert len(hits) > 200


def test_captions_are_deduplicated_replaced_and_persisted(index_directory, archive):
    with Index.open(index_directory) as index:
        before = {hit.text: hit.id for hit in index.search_image(archive / "0.png")}
        update_index(index_directory, captions=["a harbour", "Dunes", " dunes ", "A  HARBOUR", ""])
        update_index(index_directory)
        after = {hit.text: hit.id for hit in index.search_image(archive / "0.png")}
    assert sorted(after) == ["Dunes", "a harbour"]
    assert after["a harbour"] == before["a harbour"]


def test_long_query_is_truncated_and_flagged(scene_index):
    index, _ = scene_index
    full_length_hits, truncated_hits = (
        index.search_text("ship " * 75),
        index.search_text("ship " * 75 + "desert"),
    )
    assert (full_length_hits.truncated, truncated_hits.truncated) == (False, True)
    assert full_length_hits == truncated_hits


@pytest.mark.parametrize("exact", [False, True])
def test_hits_that_overlap_a_better_hit_are_suppressed(scene_index, exact):
    index, _ = scene_index
    all_hits = index.search_text("a field", 1000, distinct=False)
    assert len(all_hits) == index.get_info().tiles
    expected, boxes = [], []
    for hit in all_hits:
        col, row, width, height = hit.window
        box = shapely.box(col, row, col + width, row + height)
        if all((box & kept_box).area <= min(box.area, kept_box.area) / 2 for kept_box in boxes):
            expected.append(hit.id)
            boxes.append(box)
    assert len(expected) < len(all_hits)
    assert [hit.id for hit in index.search_text("a field", 8, exact=exact)] == expected[:8]


def test_tile_record_and_thumbnail(scene_index):
    index, image = scene_index
    hit = next(hit for hit in index.search_text("x", 1000, distinct=False) if hit.window == (32, 64, 64, 64))
    assert hit.bbox == pytest.approx((10.32, 48.72, 10.96, 49.36))
    assert index.get_tile(hit.id).model_dump().items() <= hit.model_dump().items()
    assert np.array_equal(index.thumbnail(hit.id, 64), image.crop((32, 64, 96, 128)))
    for unknown_id in (hit.id + "0", "", "../x", hit.id + "9" * 30):
        with pytest.raises(NotFoundError):
            index.get_tile(unknown_id)


def test_geojson_is_readable_by_shapely(scene_index):
    hits = scene_index[0].search_text("a field", 3)
    collection = to_geojson(hits)
    shapes = shapely.from_geojson(json.dumps(collection)).geoms
    assert list(itertools.chain(*(shape.bounds for shape in shapes))) == pytest.approx(
        [bound for hit in hits for bound in hit.bbox]
    )
    assert [feature["properties"]["score"] for feature in collection["features"]] == [
        hit.score for hit in hits
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k:"),
        ({"k": 1001}, "1000"),
        ({"alpha": float("nan")}, "alpha"),
        ({"colour": "red"}, "no such field"),
        ({"bbox": (1, 2, 3)}, "west, south"),
        ({"bbox": (0, 50, 1, 40)}, "south <= north"),
        ({"bbox": (0, 0, 1, 1), "intersects": {"type": "Point", "coordinates": [0, 0]}}, "not both"),
        ({"intersects": {"type": "Point", "coordinates": [500000, 4000000]}}, "WGS84"),
        ({"intersects": {"type": "Blob"}}, "not a GeoJSON geometry"),
        ({"datetime": "01/02/2024"}, "not a date"),
        ({"datetime": "2024-02-01/2024-01-01"}, "ends before"),
        ({"datetime": "../.."}, "needs a start or an end"),
        ({"query": " "}, "blank"),
        ({"query": "x" * 10_001}, "10,000"),
    ],
)
def test_invalid_search_options_raise_specific_errors(scene_index, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        scene_index[0].search_text(**{"query": "a field"} | options)


def test_opening_a_non_index_raises_store_error(tmp_path):
    with pytest.raises(StoreError, match="no index"):
        Index.open(tmp_path)
    (tmp_path / "tileseek.sqlite").write_text("something else entirely " * 50)
    with pytest.raises(StoreError, match="not a database"):
        Index.open(tmp_path)
