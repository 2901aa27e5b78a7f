"""`tileseek audit`. Auditing with a bundle does not import torch."""

import logging
from pathlib import Path

import numpy as np

from tileseek.encoders.encoder import Encoder
from tileseek.errors import DataError
from tileseek.files import check_empty_directory, write_atomically
from tileseek.hardware import Device
from tileseek_train.audit.duplicates import find_duplicates
from tileseek_train.audit.mismatches import score_examples
from tileseek_train.audit.report import AuditReport, DuplicatePair, ImageRecord, ScoredPair, write_report
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.evaluation.scoring import Scorer
from tileseek_train.export.cache import get_or_export_bundle
from tileseek_train.models.weights import read_training_digests

_log = logging.getLogger(__name__)

_MIN_IMAGES = 10


def audit_dataset(
    model: str,
    caption_file: Path,
    image_directory: Path,
    output_directory: Path,
    *,
    device: Device = "auto",
    skip_missing: bool = False,
) -> AuditReport:
    """Score every pair with `model`, find duplicates across splits, and write the report to `output_directory`."""
    check_empty_directory(output_directory)
    named_examples = CaptionDataset(
        caption_file, image_directory, skip_missing=skip_missing
    ).get_named_examples()
    if len(named_examples) < _MIN_IMAGES:
        raise DataError(
            f"An audit scores each pair against the others, so it needs {_MIN_IMAGES} images or more; "
            f"{caption_file} has {len(named_examples)}."
        )
    records = [ImageRecord(name, split, example.file) for name, split, example in named_examples]
    examples = [example for *_, example in named_examples]
    training_digests = read_training_digests(Path(model))
    if overlap_count := sum(example.digest in training_digests for example in examples):
        _log.warning(
            "%s was trained on %d of these images, and may have memorized their mismatched captions.",
            model,
            overlap_count,
        )

    encoder = Encoder(get_or_export_bundle(model), device)
    scorer = Scorer(encoder, encoder.manifest.image_size, encoder.manifest.local)
    captions = [
        (image_index, text) for image_index, example in enumerate(examples) for text in example.captions
    ]
    (fit, suspicion), image_vectors = score_examples(examples, scorer)
    duplicates = find_duplicates(examples, [record.split for record in records], image_vectors)
    unique_indices = np.array(list({pair: index for index, pair in enumerate(captions)}.values()))
    report = AuditReport(
        [
            ScoredPair(
                records[captions[index][0]], captions[index][1], float(suspicion[index]), float(fit[index])
            )
            for index in unique_indices[np.argsort(fit[unique_indices], kind="stable")]
        ],
        [DuplicatePair(records[first], records[second], match) for first, second, match in duplicates],
    )
    with write_atomically(output_directory.resolve()) as temporary_path:
        temporary_path.mkdir()
        write_report(report, f"{caption_file.name}, by {encoder.manifest.model}", temporary_path)
    return report
