"""Export of a model's two towers, tokenizer and manifest as a bundle."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tileseek.checksums import compute_sha256
from tileseek.encoders.bundle import HUBNESS, TOKENIZER, Manifest, Precision, Tower, get_graph_name
from tileseek.errors import ExportError
from tileseek.files import write_atomically
from tileseek_train.export.calibration import calibrate_layers
from tileseek_train.export.check import REQUIRED_COSINE, ReferenceOutputs
from tileseek_train.export.fp16 import convert_to_fp16
from tileseek_train.export.graphs import save_graph, trace_tower
from tileseek_train.export.int8 import quantize_to_int8
from tileseek_train.export.samples import generate_sample_images, generate_sample_texts
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.loading import load_model
from tileseek_train.models.vocabulary import build_tokenizer_json
from tileseek_train.models.weights import Weights

_log = logging.getLogger(__name__)

_FP32_FRACTIONS = (0, 0.1, 0.25, 0.5)
_CALIBRATION_TOKENS = 1000


def write_bundle(weights: Weights, directory: Path, precisions: Sequence[Precision]) -> None:
    """Write a bundle at `directory`. Raise `ExportError`, and write nothing, if a graph differs from torch."""
    model = load_model(weights)
    min_cosines: dict[Precision, dict[Tower, float]] = {precision: {} for precision in precisions}
    towers: tuple[Tower, ...] = ("image", "text")
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        for tower in towers:
            _log.info("Exporting the %s tower of %s (%s)", tower, weights.name, ", ".join(precisions))
            graph = trace_tower(model, tower)
            reference = ReferenceOutputs.from_model(model, tower, _create_check_batches(model, tower))
            for precision in precisions:
                path = temporary_path / get_graph_name(tower, precision)
                for candidate in _iter_candidate_graphs(model, tower, graph, precision):
                    save_graph(candidate, path)
                    cosine = reference.compute_min_cosine(path, precision)
                    if cosine >= REQUIRED_COSINE[precision]:
                        min_cosines[precision][tower] = round(cosine, 5)
                        break
                else:
                    raise ExportError(
                        f"The {precision} {tower} tower of {weights.name} disagrees with torch (cosine "
                        f"{cosine:.4f}, at least {REQUIRED_COSINE[precision]} is required), so nothing was "
                        "written." + ("" if precision == "fp32" else " Export it with --precision fp32.")
                    )
        if model.hubness:
            np.savez(temporary_path / HUBNESS, **model.hubness.to_arrays())
        (temporary_path / TOKENIZER).write_text(build_tokenizer_json(), encoding="utf-8")
        _create_manifest(model, weights, min_cosines).write(temporary_path)


def _iter_candidate_graphs(
    model: DualEncoder, tower: Tower, graph: ir.Model, precision: Precision
) -> Iterator[ir.Model]:
    """Yield `graph` converted to `precision`. For int8, each further candidate keeps more layers in fp32."""
    if precision == "int8":
        layer_params = calibrate_layers(graph, _create_calibration_samples(model, tower))
        yield from (quantize_to_int8(graph, tower, layer_params, fraction) for fraction in _FP32_FRACTIONS)
    else:
        yield convert_to_fp16(graph) if precision == "fp16" else graph.clone()


def _create_calibration_samples(model: DualEncoder, tower: Tower) -> list[NDArray[Any]]:
    if tower == "image":
        count = max(4, _CALIBRATION_TOKENS // len(model.clip.visual.positional_embedding))
        return list(generate_sample_images(min(count, 20), model.image_size, seed=0))
    return [model.tokenize([text]).numpy()[0] for text in generate_sample_texts(64, seed=0)]


def _create_check_batches(model: DualEncoder, tower: Tower) -> list[NDArray[Any]]:
    """Return inputs not used in calibration: single and batched, from one word to the full context length."""
    if tower == "image":
        images = generate_sample_images(6, model.image_size, seed=1)
        return [images[:1], images[1:]]
    texts = generate_sample_texts(16, seed=1)
    return [model.tokenize(batch).numpy() for batch in (["ship"], texts, [" ".join(texts)] * 3)]


def _create_manifest(
    model: DualEncoder, weights: Weights, min_cosines: dict[Precision, dict[Tower, float]]
) -> Manifest:
    weights_hash = compute_sha256(weights.file)
    identity = json.dumps([weights_hash, model.spec.get_identity_fields(), "clip-bpe"], sort_keys=True)
    return Manifest(
        id=hashlib.sha256(identity.encode()).hexdigest()[:32],
        model=weights.name,
        weights_sha256=weights_hash,
        dimension=model.dimension,
        image_size=model.image_size,
        context_length=model.context_length,
        local=model.local_kind,
        alpha=model.spec.alpha,
        hubness=model.hubness is not None,
        precisions=min_cosines,
    )
