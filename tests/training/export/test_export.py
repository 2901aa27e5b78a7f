import json
import shutil

import numpy as np
import pytest
import torch

from tests.support.training import load_run_model
from tileseek.encoders.bundle import Bundle
from tileseek.encoders.encoder import Encoder
from tileseek.encoders.tokenizer import pad_token_ids
from tileseek.errors import ExportError, InvalidRequestError, ModelError
from tileseek_train.export import cache, exporter
from tileseek_train.export.calibration import compute_column_scales
from tileseek_train.models.weights import resolve_weights

TEXTS = ["", "ships in a harbour", "a very long description " * 30]
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
PIXELS[0], PIXELS[1] = 0, 255


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("int8", 3e-2)])
def test_onnx_agrees_with_torch(tiny_run, tiny_bundle, precision, tolerance):
    model, encoder = load_run_model(tiny_run), Encoder(tiny_bundle, precision=precision)
    ids = pad_token_ids([encoder.tokenizer(text).ids for text in TEXTS])
    with torch.no_grad():
        expected = (*model.encode_images(torch.tensor(PIXELS)), *model.encode_texts(torch.tensor(ids)))
    for actual, expected_vectors in zip(
        (*encoder.encode_images(PIXELS), *encoder.encode_tokens(ids)), expected, strict=True
    ):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected_vectors, atol=tolerance)


def test_int8_embedding_is_independent_of_batch_and_padding(tiny_bundle):
    encoder = Encoder(tiny_bundle, "cpu", precision="int8")
    rows = [encoder.tokenizer(text).ids for text in TEXTS]
    batched, single = (
        encoder.encode_tokens(pad_token_ids(rows)),
        encoder.encode_tokens(pad_token_ids(rows[1:2])),
    )
    np.testing.assert_allclose(batched.global_vectors[1], single.global_vectors[0], atol=2e-3)
    assert not batched.local_vectors[1, len(rows[1]) :].any()
    np.testing.assert_allclose(
        encoder.encode_images(PIXELS)[0][3], encoder.encode_images(PIXELS[3:4])[0][0], atol=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_token_batches_contain_each_text_once_with_little_padding(tiny_bundle, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(1, 99, length).tolist() for length in rng.integers(2, 30, 200)]
    batches = list(Encoder(tiny_bundle, "cpu").iter_token_batches(rows))
    unpadded = {
        index: row[row > 0].tolist()
        for indices, ids in batches
        for index, row in zip(indices, ids, strict=True)
    }
    assert unpadded == dict(enumerate(rows))
    assert sum(len(ids) for _, ids in batches) == len(rows)
    assert max((ids == 0).sum() for _, ids in batches) <= 20
    assert len(batches) < len({len(row) for row in rows})


@pytest.mark.parametrize("input_count", [2, 7, 768])
def test_no_sum_of_two_byte_products_can_saturate(input_count):
    weight = np.random.default_rng(input_count).standard_t(3, (input_count, 200)).astype(np.float32)
    quantized_weight = np.rint(weight / compute_column_scales(weight)).astype(int)
    pairs = np.pad(quantized_weight, ((0, input_count % 2), (0, 0))).reshape(-1, 2, 200)
    max_sums = np.abs([[0, 255], [255, 0], [255, 255]] @ pairs).max(axis=(0, 1))
    assert (max_sums <= np.iinfo(np.int16).max).all()
    assert (max_sums >= 255 * 126).all()


def test_failed_verification_raises_and_writes_no_files(tiny_run, tmp_path, monkeypatch):
    trace_tower = exporter.trace_tower

    def trace_another_model(_, tower):
        model = load_run_model(tiny_run)
        model.clip.visual.proj.data[:, :8] *= -1
        return trace_tower(model, tower)

    monkeypatch.setattr(exporter, "trace_tower", trace_another_model)
    with pytest.raises(ExportError, match="int8 image tower of tiny disagrees with torch"):
        exporter.write_bundle(resolve_weights(str(tiny_run)), tmp_path / "bundle", ["int8"])
    assert list(tmp_path.iterdir()) == []


def test_exports_are_cached_by_weights_and_identified_without_precision(
    tiny_run, tiny_bundle, other_bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("TILESEEK_CACHE", str(tmp_path / "cache"))
    run = shutil.copytree(tiny_run, tmp_path / "tiny")
    bundle = cache.get_or_export_bundle(str(run), ["fp32"])
    assert bundle.manifest.id == tiny_bundle.manifest.id != other_bundle.manifest.id

    exports = []
    monkeypatch.setattr(
        cache,
        "_run_in_subprocess",
        lambda _, weights, directory, __: exports.append(bundle.copy_to(directory)),
    )
    assert (cache.get_or_export_bundle(str(run), ["fp32"]).directory, exports) == (bundle.directory, [])
    copy, graph = bundle.copy_to(tmp_path / "copy"), "text.fp32.onnx.data"
    assert (copy.directory / graph).samefile(bundle.directory / graph)
    assert not (copy.copy_to(tmp_path / "again").directory / graph).samefile(copy.directory / graph)
    shutil.copy(other_bundle.directory.with_name("other") / "model.safetensors", run)
    assert cache.get_or_export_bundle(str(run), ["fp32"]).directory != bundle.directory


def test_exporting_a_bundle_copies_the_requested_precisions(tiny_bundle, tmp_path):
    copy = cache.export_model(str(tiny_bundle.directory), tmp_path / "copy", ["int8"])
    assert list(Bundle.open(copy.directory).manifest.precisions) == ["int8"]
    with pytest.raises(ModelError, match="without fp32"):
        cache.export_model(str(copy.directory), tmp_path / "again", ["fp32"])
    with pytest.raises(InvalidRequestError, match="not an empty"):
        cache.export_model(str(tiny_bundle.directory), copy.directory)


def test_corrupt_or_newer_bundle_is_rejected(tiny_bundle, tmp_path):
    directory = tiny_bundle.copy_to(tmp_path / "copy", ["int8"]).directory
    (directory / "text.int8.onnx").write_bytes(b"damaged")
    with pytest.raises(ModelError, match=r"checksum of text\.int8\.onnx differs"):
        Encoder(Bundle.open(directory)).encode_tokens(np.array([[1, 2]]))
    (directory / "text.int8.onnx").unlink()
    with pytest.raises(ModelError, match=r"lacks text\.int8\.onnx"):
        Bundle.open(directory)
    (directory / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ModelError, match="upgrade tileseek"):
        Bundle.open(directory)
