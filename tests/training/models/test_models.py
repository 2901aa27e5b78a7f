"""Resolution and loading of weights, and agreement of the forward pass with open_clip."""

import logging
import pickle

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch

from tests.conftest import TINY_BACKBONE
from tests.support.training import load_run_model
from tileseek.encoders.bundle import Bundle
from tileseek.errors import ModelError, ModelUnavailableError
from tileseek_train.export import cache
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.layers import apply_attention
from tileseek_train.models.loading import load_model, read_spec
from tileseek_train.models.spec import ModelSpec
from tileseek_train.models.weights import PRESETS, Weights, resolve_default_weights, resolve_weights


@pytest.fixture
def hub(monkeypatch):
    """A fake Hugging Face hub that serves the files in the returned dictionary."""
    files = {}

    def download(repository, file):
        if (repository, file) not in files:
            raise OSError("403 Forbidden")
        return str(files[repository, file])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    return files


@pytest.mark.parametrize(
    ("preset", "location", "architecture"),
    [
        ("remoteclip", ("chendelong/RemoteCLIP", "RemoteCLIP-ViT-B-32.pt"), "ViT-B-32"),
        ("georsclip", ("Zilun/GeoRSCLIP", "ckpt/RS5M_ViT-B-32.pt"), "ViT-B-32-quickgelu"),
    ],
)
def test_presets_load_a_state_dict_and_match_open_clip(hub, tmp_path, preset, location, architecture):
    torch.manual_seed(0)
    reference = open_clip.CLIP(**open_clip.get_model_config(architecture)).eval()
    hub[location] = tmp_path / "weights.pt"
    torch.save(reference.state_dict(), hub[location])
    model = load_model(resolve_weights(preset))
    hub[location].unlink()

    pixels = torch.tensor(np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8))
    normalized = (pixels / 255 - torch.tensor(open_clip.OPENAI_DATASET_MEAN)) / torch.tensor(
        open_clip.OPENAI_DATASET_STD
    )
    ids = open_clip.tokenize(["ships in a harbour", "sand"])
    with torch.no_grad():
        expected = reference.encode_image(normalized.permute(0, 3, 1, 2), normalize=True)
        torch.testing.assert_close(model.encode_images(pixels).global_vectors, expected, atol=1e-5, rtol=0)
        expected = reference.encode_text(ids, normalize=True)
        torch.testing.assert_close(model.encode_texts(ids[:, :6]).global_vectors, expected, atol=1e-5, rtol=0)
    assert model.spec.alpha == 0.9


@pytest.mark.parametrize("variant", ["plain", "causal", "attention_mask", "key_bias"])
def test_unfused_attention_matches_fused_attention(variant):
    torch.manual_seed(0)
    qkv = torch.randn(3, 7, 48)
    attention_mask = torch.arange(7) < torch.tensor([[7], [2], [4]])
    options = {
        "plain": {},
        "causal": {"causal": True},
        "attention_mask": {"attention_mask": attention_mask},
        "key_bias": {"key_bias": torch.rand(3, 7)},
    }
    fused = apply_attention(qkv, 2, **options[variant])
    torch.testing.assert_close(apply_attention(qkv.requires_grad_(), 2, **options[variant]), fused)


def test_class_token_encoding_matches_the_global_vectors(tiny_run):
    model = load_run_model(tiny_run)
    pixels = torch.tensor(np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8))
    torch.testing.assert_close(
        model.encode_class_token(model.embed_pixels(pixels)), model.encode_images(pixels).global_vectors
    )


def test_only_openai_weights_enable_quick_gelu(tmp_path):
    assert read_spec(Weights("", tmp_path, "ViT-B-32", "openai")).backbone["quick_gelu"]
    assert not read_spec(Weights("", tmp_path, "ViT-B-32", "laion2b_s34b_b79k")).backbone.get("quick_gelu")


def test_only_the_default_model_has_a_fallback(hub, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tileseek_train"), "propagate", True)
    hub[PRESETS["clip"].repository, PRESETS["clip"].file] = tmp_path / "clip"
    assert resolve_default_weights().name == "clip"
    assert "Cannot download the weights of remoteclip" in caplog.text
    assert "Using clip instead" in caplog.text
    with pytest.raises(ModelUnavailableError, match="403"):
        cache.get_or_export_bundle("remoteclip")
    hub[PRESETS["remoteclip"].repository, PRESETS["remoteclip"].file] = tmp_path / "remoteclip"
    assert resolve_default_weights().name == "remoteclip"


@pytest.mark.parametrize(
    ("model", "message"),
    [("clop", "not a model"), ("no/such", "not a model"), ("ViT-B-32/nonsense", "openai")],
)
def test_unknown_model_is_rejected(model, message):
    with pytest.raises(ModelError, match=message):
        resolve_weights(model)


@pytest.mark.parametrize("architecture", ["ViT-B-16-SigLIP", "ViT-L-14-CLIPA", "coca_ViT-B-32", "RN50"])
def test_unsupported_architecture_is_rejected(architecture):
    spec = ModelSpec(backbone=open_clip.get_model_config(architecture), mean=(0, 0, 0), std=(1, 1, 1))
    with pytest.raises(ModelError, match="not supported"):
        DualEncoder(spec)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_loading_runs_no_pickled_code(tmp_path, monkeypatch):
    monkeypatch.setattr(open_clip, "get_model_config", lambda _: dict(TINY_BACKBONE))
    (tmp_path / "weights.pt").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(ModelError, match="does not contain the weights"):
        load_model(resolve_weights(f"ViT-B-32/{tmp_path / 'weights.pt'}"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("open_model", [resolve_weights, Bundle.open])
def test_inaccessible_model_raises_os_error(open_model, tmp_path):
    (tmp_path / "model").symlink_to("model")  # A symlink loop, because permissions do not apply to root.
    with pytest.raises(OSError, match="symbolic links"):
        open_model(str(tmp_path / "model"))
