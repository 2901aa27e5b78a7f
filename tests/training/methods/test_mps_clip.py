import numpy as np
import pytest
import torch

from tests.support.training import load_run_model
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.datasets.sampling import EpochSampler
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.methods.base import add_method_layers
from tileseek_train.methods.mps_clip.method import MpsClip, MpsClipSettings
from tileseek_train.methods.mps_clip.relevance import RelevanceMapper
from tileseek_train.models.layers import l2_normalize
from tileseek_train.models.spec import AdapterSpec, RefinerSpec
from tileseek_train.runtime.device import DeviceConfig

TEXTS = ["ships", "a long row of white ships is moored at a pier in the harbour", "two tanks"]
LAYER_SPECS = [{}, {"adapters": AdapterSpec()}, {"refiner": RefinerSpec(hidden=64)}]


@pytest.fixture
def base_model(tiny_run):
    torch.manual_seed(0)
    return load_run_model(tiny_run)


def perturb_new_layers(model):
    for name, parameter in model.named_parameters():
        if not name.startswith("clip."):
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("layer_spec", LAYER_SPECS[1:])
def test_new_layers_are_initially_the_identity(layer_spec, base_model):
    pixels, ids = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8), base_model.tokenize(TEXTS)
    model = add_method_layers(base_model, **layer_spec).eval()
    torch.testing.assert_close(model.encode_images(pixels)[0], base_model.encode_images(pixels)[0])
    torch.testing.assert_close(model.encode_texts(ids)[0], base_model.encode_texts(ids)[0])


@pytest.mark.parametrize("layer_spec", LAYER_SPECS)
@pytest.mark.parametrize("training", [False, True])
def test_text_vectors_are_independent_of_padding_and_batch(layer_spec, training, base_model, monkeypatch):
    monkeypatch.setattr("tileseek_train.models.adapted._DROPOUT", 0)
    model = perturb_new_layers(add_method_layers(base_model, **layer_spec))
    batched = model.train(training).encode_texts(model.tokenize(TEXTS))
    for text, global_vector, local in zip(TEXTS, *batched, strict=True):
        single = model.eval().encode_texts(model.tokenize([text]))
        length = single.local_vectors.shape[1]
        torch.testing.assert_close((global_vector, local[:length]), (single[0][0], single[1][0]))
        assert not local[length:].any()


def test_image_adapter_matches_torch_attention(base_model):
    adapter = perturb_new_layers(add_method_layers(base_model, adapters=AdapterSpec())).image_adapters[0]
    mlp_output = torch.randn(2, 5, 128)
    attention = torch.nn.MultiheadAttention(128, 8, batch_first=True)
    attention.in_proj_weight, attention.in_proj_bias = adapter.attention.qkv.parameters()
    attention.out_proj = adapter.attention.out
    z = torch.nn.functional.gelu(adapter.down(mlp_output))
    torch.testing.assert_close(
        adapter(mlp_output, None), adapter.gate.sigmoid() * adapter.up(z + attention(z, z, z)[0])
    )


@pytest.mark.parametrize("published", [False, True])
def test_heads_take_the_regions_of_a_sample_or_else_its_whole_image(published, base_model, synthetic_dataset):
    no_augmentation = {"crop": 1, "flip": False, "turn": False}
    settings = {
        "augmentation": no_augmentation,
        "region_gradient": published,
        "adapters": {"residual_heads": not published},
    }
    method = MpsClip(base_model, "hash", MpsClipSettings.from_config(None, settings))
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "train"
    )
    method.prepare_data(examples, DeviceConfig.configure("cpu", "fp32"))
    batch = method.load_batch(EpochSampler(examples, "captions", 0, 0).get_samples(0, 80), 0)
    images = batch["pixels"][:80]
    regions = batch["pixels"][80:]
    sample_indices = batch["region_sample_indices"]
    assert 25 < len(sample_indices.unique()) < 55
    assert set(sample_indices.bincount().tolist()) == {0, 2}
    inside = regions.any(dim=-1).bool()
    assert torch.equal(regions[inside], images[sample_indices][inside])
    assert 0 < inside.float().mean(dim=(1, 2)).min() <= inside.float().mean(dim=(1, 2)).max() < 1

    model, encoded = method.model, method.eval().encode_batch(batch)
    for row in range(10):
        head_images = regions[sample_indices == row] if row in sample_indices else images[row : row + 1]
        pooled = l2_normalize(model.encode_images(head_images).global_vectors.mean(dim=0))
        expected = torch.stack([l2_normalize(head(pooled)) for head in model.heads])
        torch.testing.assert_close(encoded["perspectives"][row], expected)
        assert torch.allclose(expected, pooled, atol=1e-5) != published
    encoded["perspectives"][sample_indices].sum().backward()
    assert bool(model.image_adapters[0].up.weight.grad.any()) == published


def test_scores_are_independent_of_the_image_captions(base_model, synthetic_dataset):
    scorer = create_scorer(
        perturb_new_layers(add_method_layers(base_model, adapters=AdapterSpec())),
        DeviceConfig.configure("cpu", "fp32"),
    )
    examples = CaptionDataset(synthetic_dataset.caption_file, synthetic_dataset.image_directory).get_split(
        "test"
    )
    recaptioned = [example._replace(captions=("ships",)) for example in examples]
    np.testing.assert_array_equal(
        *(list(scorer.iter_scores(variant, TEXTS)) for variant in (examples, recaptioned))
    )


def test_region_proposal_resumes_after_an_interrupt(base_model, synthetic_dataset, monkeypatch):
    examples = CaptionDataset(
        synthetic_dataset.caption_file, synthetic_dataset.image_directory
    ).get_all_examples()
    counts = []
    compute_maps = RelevanceMapper.compute_maps

    def interrupt_second_call(self, pixels, keywords):
        counts.append(len(pixels))
        if len(counts) == 2:
            raise KeyboardInterrupt
        return compute_maps(self, pixels, keywords)

    monkeypatch.setattr(RelevanceMapper, "compute_maps", interrupt_second_call)
    method = MpsClip(base_model, "other weights", MpsClipSettings())
    device_config = DeviceConfig.configure("cpu", "fp32")
    with pytest.raises(KeyboardInterrupt):
        method.prepare_data(examples, device_config)
    method.prepare_data(examples, device_config)
    method.prepare_data(examples, device_config)
    assert counts == [32, 32, 32, 16]
