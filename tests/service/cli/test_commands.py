"""The commands, each run in a subprocess."""

import json
import subprocess
import sys

import pytest

from tests.support.archives import write_archive, write_image
from tests.support.processes import run_tileseek, start_server_process
from tests.support.service import get_results


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny_bundle):
    workspace = tmp_path_factory.mktemp("cli")
    write_archive(workspace / "images", 3)
    write_image(workspace / "images" / "[red]\x1b[2J.png", 9)
    (workspace / "images" / "broken.jpg").write_text("not an image")
    (workspace / "captions.txt").write_text("ships, cranes and a quay\n\na forest\na forest\n")
    options = ["--model", tiny_bundle.directory, "--captions", workspace / "captions.txt", "--json"]
    report = json.loads(
        run_tileseek(
            "index", workspace / "images", "--index", workspace / "index", *options, expected_status=3
        ).stdout
    )
    assert [failure["source"] for failure in report.pop("failed")] == ["images/broken.jpg"]
    assert report == {
        "added": 4,
        "updated": 0,
        "moved": 0,
        "unchanged": 0,
        "removed": 0,
        "missing": 0,
        "tiles": 4,
    }
    return workspace


def test_search_output_matches_the_http_api(workspace):
    image = workspace / "images" / "0.png"
    by_text = json.loads(
        run_tileseek("search", "a quay", "--index", workspace / "index", "-k", 3, "--json").stdout
    )
    by_image = json.loads(
        run_tileseek("search", "--image", image, "--index", workspace / "index", "--json").stdout
    )
    assert sorted(hit["text"] for hit in by_image["results"]) == ["a forest", "ships, cranes and a quay"]
    with start_server_process(workspace / "index") as client:
        response = client.post("/search/text", json={"query": "a quay", "k": 3})
        assert response.json() | {"took_ms": 0} == by_text | {"took_ms": 0}
        assert (
            get_results(client.post("/search/image", files={"file": image.read_bytes()}))
            == by_image["results"]
        )


def test_control_characters_in_names_are_escaped(workspace):
    for command in (["search", "x"], ["info"]):
        output = run_tileseek(*command, "--index", workspace / "index").stdout
        assert "images/[red]\\x1b[2J.png" in output


def test_truncation_warning_goes_to_stderr(workspace):
    process = run_tileseek("search", "ship " * 100, "--index", workspace / "index", "--geojson")
    assert "truncated" in process.stderr
    assert len(json.loads(process.stdout)["features"]) == 4


def test_info_and_verify_describe_the_index(workspace):
    info = json.loads(run_tileseek("info", "--index", workspace / "index", "--json").stdout)
    assert (info["model"], info["tiles"], info["roots"]) == ("tiny", 4, {"images": str(workspace / "images")})
    assert all(source["rendering"]["reason"] for source in info["source_details"])
    assert json.loads(run_tileseek("verify", "--index", workspace / "index", "--json").stdout)["ok"]


def test_migration_fails_until_the_missing_source_is_removed(tmp_path, tiny_bundle, other_bundle):
    index_option, files = ["--index", tmp_path / "index"], write_archive(tmp_path / "images", 2)
    run_tileseek("index", tmp_path / "images", *index_option, "--model", tiny_bundle.directory)
    files[0].unlink()
    assert (
        "images/0.png"
        in run_tileseek("migrate", *index_option, "--model", other_bundle.directory, expected_status=1).stdout
    )
    assert "1 removed" in run_tileseek("remove", "images/0.png", *index_option).stdout
    assert (
        "now uses other" in run_tileseek("migrate", *index_option, "--model", other_bundle.directory).stdout
    )
    assert (
        json.loads(run_tileseek("migrate", *index_option, "--rollback", "--json").stdout)["model"] == "tiny"
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["search"], 2, "either a text or --image"),
        (["search", "x", "-k", "0"], 2, "k:"),
        (["search", "x", "--bbox", "1;2;3;4"], 2, "--bbox takes numbers"),
        (["search", "--image", "nothing.png"], 1, "nothing.png"),
        (["index", "nowhere"], 2, "does not exist"),
        (["index", "--model", "clop"], 1, "not a model"),
        (["migrate"], 2, "Give one of"),
    ],
)
def test_errors_are_one_line_with_an_exit_status(workspace, arguments, status, cause):
    process = run_tileseek(*arguments, "--index", workspace / "index", expected_status=status)
    assert cause in process.stderr
    assert (process.stdout, process.stderr.count("\n")) == ("", 1)


def test_help_imports_no_heavy_dependency():
    script = "import sys, tileseek_service.cli.main; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "typer" in modules
    assert not {"torch", "numpy", "faiss", "onnxruntime", "fastapi", "rasterio"} & set(modules)
