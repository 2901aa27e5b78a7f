"""`tileseek doctor`. A second CPU index simulates the GPU, with and without injected faults."""

import json

import faiss
import numpy as np
import pytest

from tests.support.archives import write_image
from tests.support.processes import run_tileseek
from tileseek import Index, update_index
from tileseek.encoders import runtime
from tileseek.search.searcher import Searcher
from tileseek.vector_index.faiss_index import FlatIndex
from tileseek_service.doctor import devices, installation
from tileseek_service.doctor.runner import run_checks


def get_statuses(directory, device="auto"):
    return {result.check: result.status for result in run_checks(directory, device)}


def test_working_installation_passes(index_directory):
    process = run_tileseek("doctor", "--index", index_directory, "--json")
    report = json.loads(process.stdout)
    assert report["ok"] is True
    passed = {check["check"] for check in report["checks"] if check["status"] == "ok"}
    assert passed >= {"runtimes", "database", "imagery", "page", "index"}


def test_missing_index_and_moved_imagery_fail(tmp_path, tiny_bundle):
    process = run_tileseek("doctor", "--index", tmp_path, expected_status=1)
    assert "There is no index" in process.stdout
    image_path = write_image(tmp_path / "imagery/a.png", 0)
    update_index(tmp_path / "index", image_path, bundle=tiny_bundle)
    image_path.unlink()
    assert get_statuses(tmp_path / "index")["index"] == "failed"


def test_conflicting_runtime_builds_fail(tmp_path, monkeypatch):
    for name in ("faiss_cpu", "faiss_gpu"):
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.check_runtimes().status == "failed"


@pytest.mark.skipif(runtime.find_cuda_problem() is None, reason="this machine has a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_requested_or_broken_gpu_fails(index_directory, monkeypatch):
    assert (get_statuses(None)["gpu"], get_statuses(None, "cuda")["gpu"]) == ("note", "failed")
    monkeypatch.setattr(runtime, "find_cuda_problem", lambda: None)
    assert get_statuses(index_directory)["gpu encoders"] == "failed"


@pytest.fixture
def fp32_index(index_directory):
    with Index.open(index_directory, device="cpu", precision="fp32") as index:
        yield index


def test_different_embeddings_are_detected(index, fp32_index, other_bundle, tmp_path):
    assert devices.check_encoders(index, fp32_index).status == "ok"
    update_index(tmp_path / "index", write_image(tmp_path / "imagery/a.png", 0), bundle=other_bundle)
    with Index.open(tmp_path / "index") as other_index:
        assert devices.check_encoders(index, other_index).status == "failed"


def test_ignored_filter_is_detected(index, fp32_index, monkeypatch):
    assert devices.check_search(index, fp32_index).status == "ok"
    search = Searcher.search_tiles

    def search_without_bbox(self, query, options):
        is_fp32 = self.encoder.precision == "fp32"
        return search(self, query, options.model_copy(update={"bbox": None} if is_fp32 else {}))

    monkeypatch.setattr(Searcher, "search_tiles", search_without_bbox)
    assert devices.check_search(index, fp32_index).status == "failed"


@pytest.mark.parametrize("fault", [None, "ranking", "selector"])
def test_gpu_faiss_faults_are_detected(monkeypatch, fault):
    class FakeGpuIndex:
        def __init__(self, index):
            self.index, self.add = index, index.add

        def search(self, vectors, count):
            return self.index.search(np.roll(vectors, int(fault == "ranking")), count)

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(
        faiss, "index_cpu_to_gpu", lambda _, __, index, *___: FakeGpuIndex(index), raising=False
    )
    if fault == "selector":
        search = FlatIndex.search
        monkeypatch.setattr(
            FlatIndex,
            "search",
            lambda self, queries, count, mask, nprobe_multiplier: search(
                self, queries, count, mask if self.device == "cpu" else None, nprobe_multiplier
            ),
        )
    assert devices.check_faiss_indexes().status == ("failed" if fault else "ok")
