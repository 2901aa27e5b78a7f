"""Comparison of an exported graph with its torch model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tileseek.encoders.bundle import Precision, Tower
from tileseek.encoders.runtime import find_cuda_problem, open_session
from tileseek.hardware import get_cpu_count
from tileseek_train.models.dual_encoder import DualEncoder

REQUIRED_COSINE: dict[Precision, float] = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.99}


@dataclass(frozen=True)
class ReferenceOutputs:
    """Input batches of different sizes and lengths, each with the torch model's global and local vectors."""

    batches: Sequence[tuple[NDArray[Any], NDArray[np.float32], NDArray[np.float32]]]

    @classmethod
    def from_model(cls, model: DualEncoder, tower: Tower, inputs: Sequence[NDArray[Any]]) -> ReferenceOutputs:
        encode = model.encode_images if tower == "image" else model.encode_texts
        with torch.inference_mode():
            outputs = [encode(torch.from_numpy(batch)) for batch in inputs]
        return cls(
            [
                (batch, global_vectors.numpy(), local_vectors.numpy())
                for batch, (global_vectors, local_vectors) in zip(inputs, outputs, strict=True)
            ]
        )

    def compute_min_cosine(self, graph: Path, precision: Precision) -> float:
        """Return the lowest cosine to torch over each input's global vector and its flattened local vectors."""
        session = open_session(
            graph, cuda=precision == "fp16" and find_cuda_problem() is None, threads=get_cpu_count()
        )
        cosines = []
        for batch, *expected_outputs in self.batches:
            for actual, expected in zip(
                session.run(None, {session.get_inputs()[0].name: batch}), expected_outputs, strict=True
            ):
                actual, expected = actual.reshape(len(batch), -1), expected.reshape(len(batch), -1)
                # Dividing by the larger squared norm also detects a correct direction with a wrong norm.
                max_squared_norm = np.maximum(np.square(actual).sum(axis=1), np.square(expected).sum(axis=1))
                cosines.append((actual * expected).sum(axis=1) / max_squared_norm)
        return float(np.nan_to_num(np.concatenate(cosines)).min())
