"""A conventional ONNX baseline: fp32 graphs, text padded to 77, and a flat FAISS index.

Each step is a command of this module. Only the export imports torch.
"""

import base64
import io
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import Client, Command, run_command, time_best_batch_size
from benchmarks.scene import iter_windows
from tileseek.encoders.tokenizer import Tokenizer

_MODULE_COMMAND = [sys.executable, "-m", "benchmarks.plain_onnx"]
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


class PlainOnnx:
    name = "plain ONNX"

    def __init__(self, model: Path, device: str, batch_sizes: list[int]) -> None:
        self._model, self._device, self._batch_sizes = model, device, list(batch_sizes)
        if not (model / "tokenizer.json").exists():
            run_command([*_MODULE_COMMAND, "export", model])

    def ingest(self, source: Path, work_directory: Path) -> float:
        """Return the seconds at the best batch size, which the first call selects."""
        command = [*_MODULE_COMMAND, "ingest", self._model, self._device, source, work_directory]
        return time_best_batch_size(self._batch_sizes, lambda size: [*command, size])

    def get_server_command(self, work_directory: Path, port: int) -> Command:
        return [*_MODULE_COMMAND, "serve", self._model, self._device, work_directory, port]

    @staticmethod
    def search(client: Client, query: str | bytes) -> Any:
        field = {"text": query} if isinstance(query, str) else {"image": base64.b64encode(query).decode()}
        return client.post_json("/search", **field)


def run_export(model: str) -> None:
    import open_clip
    import torch

    from tileseek_train.models.vocabulary import build_tokenizer_json

    Path(model).mkdir(parents=True, exist_ok=True)
    clip = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    clip.forward = lambda ids: clip.encode_text(ids)
    towers = {"image": (clip.visual, torch.zeros(2, 3, 224, 224)), "text": (clip, torch.ones(2, 77).long())}
    for name, (tower, example) in towers.items():
        shapes = [{0: torch.export.Dim("batch")}]
        torch.onnx.export(tower, (example,), f"{model}/{name}.onnx", input_names=["x"], dynamic_shapes=shapes)
    Path(model, "tokenizer.json").write_text(build_tokenizer_json(), "utf-8")


def run_ingest(model: str, device: str, source: str, work_directory: str, batch_size: str) -> None:
    import faiss

    session, index = _open_session(model, "image", device), faiss.IndexFlatIP(512)
    images = _iter_images(Path(source))
    while batch := list(islice(images, int(batch_size))):
        index.add(_encode_batch(session, np.stack([_preprocess_image(image) for image in batch])))
    Path(work_directory).mkdir(exist_ok=True)
    faiss.write_index(index, f"{work_directory}/flat.faiss")


def run_serve(model: str, device: str, work_directory: str, port: str) -> None:
    import faiss
    import uvicorn
    from fastapi import FastAPI

    image_session, text_session = _open_session(model, "image", device), _open_session(model, "text", device)
    tokenizer = Tokenizer(Path(model, "tokenizer.json").read_text("utf-8"), 77)
    index, app = faiss.read_index(f"{work_directory}/flat.faiss"), FastAPI()

    @app.post("/search")
    def search(query: dict[str, str]) -> list[dict[str, float]]:
        if "text" in query:
            ids = tokenizer(query["text"]).ids
            vector = _encode_batch(text_session, np.pad(np.array(ids, np.int64), (0, 77 - len(ids)))[None])
        else:
            vector = _encode_batch(
                image_session,
                _preprocess_image(Image.open(io.BytesIO(base64.b64decode(query["image"]))))[None],
            )
        scores, rows = (array[0].tolist() for array in index.search(vector, 10))
        return [{"id": row, "score": score} for row, score in zip(rows, scores, strict=True)]

    uvicorn.run(app, host="127.0.0.1", port=int(port))


def _open_session(model: str, tower: str, device: str) -> Any:
    import onnxruntime

    provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
    if device == "cuda":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(f"{model}/{tower}.onnx", providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    return session


def _iter_images(source: Path) -> Iterator[Image.Image]:
    return map(Image.open, sorted(source.iterdir())) if source.is_dir() else iter_windows(source)


def _preprocess_image(image: Image.Image) -> Any:
    pixels = np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC), np.float32)
    return ((pixels / 255 - _MEAN) / _STD).transpose(2, 0, 1)


def _encode_batch(session: Any, inputs: Any) -> Any:
    vectors = session.run(None, {"x": inputs})[0]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    {"export": run_export, "ingest": run_ingest, "serve": run_serve}[sys.argv[1]](*sys.argv[2:])
