"""The clip-retrieval baseline, in its own virtual environment, with the weights of the `clip` preset."""

import base64
import json
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Client, Command, run_command, time_best_batch_size
from benchmarks.scene import iter_windows

_PYTHON = os.environ.get("PEER_PYTHON", "python3.12")  # Its NumPy has no wheels for later versions.
_REQUIREMENTS = ["clip-retrieval==2.45.0", "setuptools<70"]
_MODEL_OPTIONS = ["--clip_model", "open_clip:ViT-B-32-quickgelu/openai", "--use_jit", "False"]
# Patches two behaviors that have no option: binding to all interfaces, and embedding images in responses.
_SERVER_SCRIPT = """
import flask
run = flask.Flask.run
flask.Flask.run = lambda app, host, **options: run(app, host="127.0.0.1", **options)
from clip_retrieval.cli import main
import sys
sys.modules["clip_retrieval.clip_back"].convert_metadata_to_base64 = lambda meta: None
main()
"""


class ClipRetrieval:
    name = "clip-retrieval"

    def __init__(self, environment: Path, device: str, batch_sizes: list[int]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Disables an import-time update check.
        self._bin, self._batch_sizes = environment / "bin", list(batch_sizes)
        self._device_prefix = ["env", "CUDA_VISIBLE_DEVICES="] if device == "cpu" else []
        if not (self._bin / "clip-retrieval").exists():
            run_command([_PYTHON, "-m", "venv", environment])
            run_command([self._bin / "pip", "install", *_REQUIREMENTS])

    def ingest(self, source: Path, work_directory: Path) -> float:
        """Return the seconds at the best batch size, which the first call selects. A scene is first cut into JPEGs."""
        started, image_directory = time.perf_counter(), source
        if source.is_file():
            (image_directory := work_directory / "tiles").mkdir(parents=True)
            for tile_index, image in enumerate(iter_windows(source)):
                image.save(image_directory / f"{tile_index}.jpg", quality=95)
        tiling_seconds, command = (
            time.perf_counter() - started,
            [*self._device_prefix, self._bin / "clip-retrieval"],
        )
        options = [*_MODEL_OPTIONS, "--enable_text", "False", "--num_prepro_workers", 1, "--batch_size"]
        encoding_seconds = time_best_batch_size(
            self._batch_sizes,
            lambda size: [
                *command,
                "inference",
                image_directory,
                work_directory / f"batch-{size}",
                *options,
                size,
            ],
        )
        indexing_seconds = run_command(
            [*command, "index", work_directory / f"batch-{self._batch_sizes[0]}", work_directory / "index"]
        )
        return tiling_seconds + encoding_seconds + indexing_seconds

    def get_server_command(self, work_directory: Path, port: int) -> Command:
        (work_directory / "indices.json").write_text(json.dumps({"images": str(work_directory / "index")}))
        disabled_features = ["--enable_mclip_option", "False", "--provide_aesthetic_embeddings", "False"]
        options = [
            "--indices_paths",
            work_directory / "indices.json",
            "--port",
            port,
            *_MODEL_OPTIONS,
            *disabled_features,
        ]
        return [*self._device_prefix, self._bin / "python", "-c", _SERVER_SCRIPT, "back", *options]

    @staticmethod
    def search(client: Client, query: str | bytes) -> Any:
        field = {"text": query} if isinstance(query, str) else {"image": base64.b64encode(query).decode()}
        return client.post_json(
            "/knn-service", **field, modality="image", num_images=10, indice_name="images", deduplicate=False
        )
