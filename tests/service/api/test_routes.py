"""The responses of the routes."""

import csv
import io
import json

import numpy as np
import pytest
import shapely
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.archives import write_image
from tests.support.imagery import to_planes, write_raster
from tests.support.service import CAPTIONS, TILE_COUNT, get_ids, get_results
from tileseek import Index, update_index
from tileseek.encoders.encoder import Encoder
from tileseek.vector_index.faiss_index import FlatIndex


def dump_hits(hits):
    return hits.to_response().model_dump(mode="json")["results"]


def post_image(client, data, **fields):
    return client.post("/search/image", files={"file": ("upload", data)}, data=fields)


@pytest.mark.parametrize("options", [{}, {"k": 3, "alpha": 0.5, "exact": True}, {"k": 1000, "min_score": -1}])
def test_text_search_matches_the_library(client, index, options):
    body = client.post("/search/text", json={"query": "a harbour", **options}).json()
    assert body["results"] == dump_hits(index.search_text("a harbour", **options))
    assert (body["alpha"], body["truncated"]) == (options.get("alpha", 0.9), False)


def test_long_query_is_reported_as_truncated(client):
    assert client.post("/search/text", json={"query": "ship " * 2000}).json()["truncated"]


@pytest.mark.parametrize(
    ("options", "form", "expected_count"),
    [
        ({"bbox": [10.1, 49.1, 11.9, 49.9]}, {"bbox": "10.1,49.1,11.9,49.9"}, 2),
        ({"bbox": [179.9, -20, -179.9, 0]}, {"bbox": ["179.9", "-20", "-179.9", "0"]}, 3),
        ({"datetime": "2023-01-01/.."}, {"datetime": "2023-01-01/.."}, 12),
        (
            {"intersects": {"type": "Point", "coordinates": [20.5, 44.5]}},
            {"intersects": '{"type": "Point", "coordinates": [20.5, 44.5]}'},
            1,
        ),
    ],
)
def test_filters_select_the_same_tiles_in_json_and_forms(
    client, imagery_directory, options, form, expected_count
):
    by_text = get_results(client.post("/search/text", json={"query": "a road", "k": 99, **options}))
    by_image = get_results(
        post_image(client, (imagery_directory / "plain.png").read_bytes(), target="tiles", k=99, **form)
    )
    assert len(by_text) == expected_count
    assert sorted(get_ids(by_image)) == sorted(get_ids(by_text))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GeoTIFF"])
def test_uploaded_copy_ranks_its_original_first(client, imagery_directory, tmp_path, image_format):
    original, copy = Image.open(imagery_directory / "plain.png"), tmp_path / "copy.tif"
    if image_format == "GeoTIFF":
        write_raster(copy, to_planes(np.asarray(original)))
    else:
        original.save(copy, image_format, **({"quality": 98} if image_format in ("JPEG", "WEBP") else {}))
    assert (
        get_results(post_image(client, copy.read_bytes(), target="tiles"))[0]["source"] == "imagery/plain.png"
    )


def test_image_search_returns_captions_by_default(client, index, imagery_directory):
    image_path = imagery_directory / "plain.png"
    actual = get_results(post_image(client, image_path.read_bytes()))
    assert actual == dump_hits(index.search_image(image_path))
    assert sorted(hit["text"] for hit in actual) == sorted(CAPTIONS)


def test_relevance_feedback_applies_to_every_search_route(client, index, imagery_directory):
    first, second = get_ids(index.search_text("a road", 2))
    examples, image_path = {"like": [first], "unlike": [second]}, imagery_directory / "plain.png"
    assert get_results(client.post("/search/similar", json=examples)) == dump_hits(
        index.search_similar(**examples)
    )
    for route in ("/search/text", "/search/similar"):
        actual = get_results(client.post(route, json={"query": "a lake", **examples}))
        assert actual == dump_hits(index.search_text("a lake", **examples))
    actual = get_results(post_image(client, image_path.read_bytes(), target="tiles", **examples))
    assert actual == dump_hits(index.search_image(image_path, target="tiles", **examples))
    assert actual != get_results(
        post_image(client, image_path.read_bytes(), target="tiles", query="a lake", **examples)
    )


def test_batch_returns_responses_in_request_order(client, index):
    tile_id = index.search_text("a road")[0].id
    searches = [
        {"like": [tile_id]},
        {"query": "a lake", "k": 2},
        {"query": "two big ships", "datetime": "2021-03-05"},
    ]
    responses = client.post("/search/batch", json={"searches": searches}).json()["answers"]
    assert [response["results"] for response in responses] == [
        get_results(client.post("/search/similar", json=search)) for search in searches
    ]


def test_geojson_contains_footprints(client):
    search = {"query": "a road", "bbox": [179.9, -16.9, -179.9, -16.1], "format": "geojson"}
    response = client.post("/search/text", json=search)
    assert response.headers["content-type"] == "application/geo+json"
    expected_geometry = shapely.box(179.5, -17, 180, -16) | shapely.box(-180, -17, -179.5, -16)
    assert shapely.from_geojson(response.text).geoms[0].equals(expected_geometry)


def test_csv_has_one_row_per_hit(client, index):
    response = client.post("/search/text", json={"query": "a road", "k": TILE_COUNT, "format": "csv"})
    rows, hits = list(csv.DictReader(io.StringIO(response.text))), index.search_text("a road", TILE_COUNT)
    assert [(row["source"], float(row["score"]), row["south"]) for row in rows] == [
        (hit.source, hit.score, str(hit.bbox[1]) if hit.bbox else "") for hit in hits
    ]


def test_csv_escapes_formulas(client, imagery_directory):
    response = post_image(client, (imagery_directory / "plain.png").read_bytes(), format="csv")
    texts = {row["text"] for row in csv.DictReader(io.StringIO(response.text))}
    assert texts == set(CAPTIONS) - {"=1+1"} | {"'=1+1"}


def test_tile_routes_return_record_images_and_captions(client, index, imagery_directory):
    (hit,) = get_results(
        client.post("/search/text", json={"query": "a road", "bbox": [11.5, 48.5, 11.5, 48.5]})
    )
    path = f"/tiles/{hit['id']}"
    assert client.get(path).json().items() <= hit.items()
    thumbnail = Image.open(io.BytesIO(client.get(hit["thumbnail"], params={"size": 100}).content))
    source = Image.open(imagery_directory.parent / hit["source"]).crop((100, 100, 200, 200))
    assert np.abs(np.asarray(thumbnail, int) - source).mean() < 5
    assert Image.open(io.BytesIO(client.get(f"{path}/surroundings").content)).size == (672, 672)
    assert get_results(client.get(f"{path}/captions?k=2")) == dump_hits(index.captions(hit["id"], 2))


def test_info_describes_the_index(client):
    info = client.get("/info").json()
    assert (info["tiles"], info["bbox"], info["limits"]["k"]) == (TILE_COUNT, [-180, -19, 180, 50], 1000)
    assert (info["model"], info["sources"], info["captions"]) == ("tiny", 5, len(CAPTIONS))


def test_info_reports_the_device_of_each_component(start_server, monkeypatch):
    client = start_server(device="cpu")

    def get_devices():
        info = client.get("/info").json()
        return info["encoder_device"], info["faiss_device"]

    assert get_devices() == ("cpu", "cpu")
    monkeypatch.setattr(Encoder, "device", "cuda")
    assert get_devices() == ("cuda", "cpu")
    monkeypatch.setattr(FlatIndex, "device", "cuda")
    assert get_devices() == ("cuda", "cuda")


def test_metrics_count_by_route_pattern(start_server):
    client = start_server()
    for path in ("/tiles/one", "/tiles/two", "/three"):
        client.get(path)
    families = text_string_to_metric_families(client.get("/metrics").text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["tileseek_requests_total", "/tiles/{id}", "404"] == 2
    assert values["tileseek_requests_total", "other", "404"] == 1
    assert values["tileseek_tiles",] == TILE_COUNT


def test_updates_are_served_and_missing_source_leaks_no_path(start_server, tmp_path, tiny_bundle):
    first = write_image(tmp_path / "imagery/first.png", 0)
    update_index(tmp_path / "index", first.parent, bundle=tiny_bundle)
    client = start_server(index=tmp_path / "index", ready=False)
    assert [client.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200, 503, 200]
    client.service.start(Index.open(tmp_path / "index"))
    (hit,) = get_results(client.post("/search/text", json={"query": "a road"}))
    write_image(tmp_path / "imagery/second.png", 1)
    update_index(tmp_path / "index")
    first.unlink()
    assert [
        result["source"] for result in get_results(client.post("/search/similar", json={"like": [hit["id"]]}))
    ] == ["imagery/second.png"]
    missing_response = client.get(hit["thumbnail"])
    assert missing_response.status_code == 404
    assert str(tmp_path) not in missing_response.text + json.dumps(client.get("/info").json())
