"""A tiny CLIP with random weights, as a run's directory and as a bundle. Tests of logic use these."""

import os
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.remote_server import RemoteServer
from tileseek.encoders.bundle import Bundle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TINY_BACKBONE = {
    "embed_dim": 64,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 64, "patch_size": 16, "width": 128, "head_width": 32, "layers": 2},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 4, "layers": 2},
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "TILESEEK_TEST_RUNS" not in os.environ:
        pytest.skip("TILESEEK_TEST_RUNS is not set")


def create_run(directory, seed):
    import torch

    from tileseek_train.models.dual_encoder import DualEncoder
    from tileseek_train.models.loading import save_model
    from tileseek_train.models.spec import ModelSpec

    torch.manual_seed(seed)
    save_model(
        DualEncoder(ModelSpec(backbone=TINY_BACKBONE, mean=(0.48, 0.46, 0.41), std=(0.27, 0.26, 0.28))),
        directory,
    )
    return directory


def create_bundle(run, directory, precisions):
    from tileseek_train.export.exporter import write_bundle
    from tileseek_train.models.weights import resolve_weights

    write_bundle(resolve_weights(str(run)), directory, precisions)
    return Bundle.open(directory)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("models") / "tiny", seed=0)


@pytest.fixture(scope="session")
def tiny_bundle(tiny_run):
    return create_bundle(tiny_run, tiny_run.with_name("tiny-bundle"), ["int8", "fp16", "fp32"])


@pytest.fixture(scope="session")
def other_bundle(tmp_path_factory):
    """The same architecture with other weights."""
    run = create_run(tmp_path_factory.mktemp("models") / "other", seed=1)
    return create_bundle(run, run.with_name("other-bundle"), ["fp32"])


@pytest.fixture(scope="session")
def real_data():
    if "TILESEEK_TEST_DATA" not in os.environ:
        pytest.skip("TILESEEK_TEST_DATA is not set")
    return Path(os.environ["TILESEEK_TEST_DATA"])


@pytest.fixture(scope="session")
def clip_bundle():
    """OpenAI's ViT-B/32 from the hub, exported with the defaults and cached as a user's would be."""
    from tileseek_train.export.cache import get_or_export_bundle

    return get_or_export_bundle("clip")


@pytest.fixture
def server(tmp_path, tmp_path_factory, monkeypatch):
    """Serves `tmp_path`, with short retry delays. No AWS client can reach another host or find real credentials."""
    with closing(RemoteServer(tmp_path, tmp_path_factory.mktemp("server"))) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "PC_SDK_SAS_URL": f"{server.url}/sas",
            "STORAGE_EMULATOR_HOST": server.url,
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("tileseek.storage.retry._INITIAL_DELAY_SECONDS", 0.002)
        yield server
