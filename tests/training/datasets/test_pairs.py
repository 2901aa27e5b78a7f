import json
import shutil

import pytest

from tileseek.errors import DataError
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.models.weights import read_training_digests


def create_dataset(synthetic_dataset, directory, records, images=None, **options):
    (directory / "captions.json").write_text(json.dumps(records))
    return CaptionDataset(directory / "captions.json", images or synthetic_dataset.image_directory, **options)


def get_file_names(examples):
    return {example.file.name for example in examples}


def test_train_and_evaluate_share_a_derived_split(synthetic_dataset, train_tiny_model, tmp_path):
    records = [
        {"image": record["filename"], "caption": record["sentences"]} for record in synthetic_dataset.records
    ]
    unsplit = create_dataset(synthetic_dataset, tmp_path, records)
    for seed in (0, 1):
        train_tiny_model(
            "clip", tmp_path / str(seed), caption_file=tmp_path / "captions.json", epochs=1, seed=seed
        )
        assert read_training_digests(tmp_path / str(seed)) == {
            example.digest for example in unsplit.get_split("train")
        }
    assert [len(unsplit.get_split(split)) for split in ("train", "val", "test")] == [64, 8, 8]
    assert (
        len(get_file_names(unsplit.get_split("train") + unsplit.get_split("val") + unsplit.get_split("test")))
        == 80
    )


def test_missing_validation_split_is_held_out_from_training(synthetic_dataset, tmp_path):
    dataset = create_dataset(
        synthetic_dataset,
        tmp_path,
        [record for record in synthetic_dataset.records if record["split"] != "val"],
    )
    assert [len(dataset.get_split(split)) for split in ("train", "val", "test")] == [36, 4, 20]
    assert all(name.endswith("3.png") for name in get_file_names(dataset.get_split("test")))


def test_held_out_images_are_excluded_from_training(synthetic_dataset, train_tiny_model, tmp_path, caplog):
    first, second, validation, test = synthetic_dataset.records[:4]
    shutil.copyfile(synthetic_dataset.image_directory / validation["filename"], tmp_path / "copy.png")
    extra = [test | {"split": "train"}, first | {"filename": str(tmp_path / "copy.png")}]
    dataset = create_dataset(
        synthetic_dataset, tmp_path, [first, second | {"split": None}, *synthetic_dataset.records[2:], *extra]
    )
    train_tiny_model("clip", tmp_path / "run", caption_file=tmp_path / "captions.json", epochs=1)
    training_digests = read_training_digests(tmp_path / "run")
    assert len(training_digests) == 39
    assert training_digests.isdisjoint(
        example.digest for example in dataset.get_split("val") + dataset.get_split("test")
    )
    for message in ("in two splits", "have no split", "copies of validation images"):
        assert message in caplog.text


def test_missing_and_unreadable_images_are_reported_before_training(
    synthetic_dataset, train_tiny_model, tmp_path, caplog
):
    (tmp_path / "broken.png").write_bytes(
        (synthetic_dataset.image_directory / synthetic_dataset.records[0]["filename"]).read_bytes()[:200]
    )
    blank = {"image": synthetic_dataset.records[0]["filename"], "caption": " "}
    absent, broken = (
        {"image": name, "caption": "a", "split": "train"} for name in ("absent.png", f"{tmp_path}/broken.png")
    )
    for record, message in [
        (absent, r"1 of 41 images are not in .*absent\.png"),
        (broken, r"unreadable.*broken\.png"),
    ]:
        create_dataset(synthetic_dataset, tmp_path, [*synthetic_dataset.records, record])
        with pytest.raises(DataError, match=message):
            train_tiny_model("clip", tmp_path / "run", caption_file=tmp_path / "captions.json")
    assert not (tmp_path / "run").exists()

    lenient = create_dataset(
        synthetic_dataset, tmp_path, [*synthetic_dataset.records, absent, broken, blank], skip_missing=True
    )
    assert [len(example.captions) for example in lenient.get_split("train")] == [2] * 40
    for message in ("absent.png", "broken.png", "1 blank captions"):
        assert message in caplog.text
