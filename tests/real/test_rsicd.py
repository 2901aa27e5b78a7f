"""OpenAI's CLIP on RSICD's test split, through the HTTP endpoints."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import requests

from tileseek.encoders.encoder import Encoder
from tileseek.imagery.whole_image import read_image

TILESEEK = [sys.executable, "-m", "tileseek_service"]
ALPHA = 0.9
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def captions_by_image(real_data):
    records = json.loads((real_data / "rsicd/captions.json").read_bytes())["images"]
    return {
        record["filename"]: [sentence["raw"].strip() for sentence in record["sentences"]]
        for record in records
        if record["split"] == "test"
    }


@pytest.fixture(scope="module")
def unique_captions(captions_by_image):
    return list(dict.fromkeys(caption for captions in captions_by_image.values() for caption in captions))


@pytest.fixture(scope="module")
def post_search(real_data, clip_bundle, tmp_path_factory):
    """A function that posts to a search endpoint of a server for the test split, and returns the results."""
    directory = tmp_path_factory.mktemp("rsicd")
    index_options, log_file = ["--index", directory / "index"], directory / "server.log"
    command = [*TILESEEK, "index", real_data / "rsicd/test", *index_options, "--model", clip_bundle.directory]
    command += ["--captions", real_data / "rsicd/captions.json", "--captions-split", "test"]
    subprocess.run(command, check=True)
    with (
        log_file.open("wb") as log,
        subprocess.Popen([*TILESEEK, "serve", *index_options, "--port", "0"], stderr=log) as server,
        requests.Session() as session,
    ):
        try:
            url = wait_for_server_url(server, log_file)

            def post(endpoint, **options):
                response = session.post(f"{url}/search/{endpoint}", timeout=TIMEOUT_SECONDS, **options)
                response.raise_for_status()
                return response.json()["results"]

            yield post
        finally:
            server.terminate()


def wait_for_server_url(server, log_file):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (match := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log_file.read_text(encoding="utf-8"))):
        assert server.poll() is None, log_file.read_text(encoding="utf-8")
        assert time.monotonic() < deadline, f"The server did not start within {TIMEOUT_SECONDS} s."
        time.sleep(0.1)
    return match[0]


def search_image_names(post_search, texts, **options):
    results = (post_search("text", json={"query": text, **options}) for text in texts)
    return [[Path(hit["source"]).name for hit in hits] for hits in results]


def compute_mean_recall(relevance):
    """Return the mean of R@1, R@5 and R@10 in percent. `relevance` has one bool per query and rank."""
    return 100 * np.mean([any(row[:k]) for row in relevance for k in (1, 5, 10)])


def compute_overlap_percent(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return 100 * np.mean([len(set(names) & set(reference)) / len(reference) for names, reference in pairs])


def rank_by_all_tokens(encoder, files, texts):
    """Return each text's top 10 file names by the fused score, computed from every token in float32."""
    embeddings = [
        encoder.encode_images(read_image(file, encoder.manifest.image_size)[None]) for file in files
    ]
    image_vectors, patches = (np.concatenate(parts) for parts in zip(*embeddings, strict=True))
    rankings = [None] * len(texts)
    for indices, ids in encoder.iter_text_batches(texts):
        text_vectors, words = encoder.encode_tokens(ids)
        cosines = np.tensordot(words, patches, axes=(2, 2))  # (texts, words, images, patches)
        pair_counts = words.any(axis=2).sum(axis=1, keepdims=True) * patches.shape[1]
        local_scores = np.sqrt(np.sum(cosines**2, axis=(1, 3)) / pair_counts)
        scores = ALPHA * text_vectors @ image_vectors.T + (1 - ALPHA) * local_scores
        for index, top_indices in zip(indices, np.argsort(-scores)[:, :10], strict=True):
            rankings[index] = [files[image_index].name for image_index in top_indices]
    return rankings


def test_text_to_image_recall_matches_the_published_value(post_search, captions_by_image, unique_captions):
    rankings = dict(
        zip(unique_captions, search_image_names(post_search, unique_captions, alpha=1), strict=True)
    )
    relevance = [
        [hit == name for hit in rankings[caption]]
        for name, captions in captions_by_image.items()
        for caption in captions
    ]
    assert compute_mean_recall(relevance) == pytest.approx(17.09, abs=0.6)


def test_image_to_text_recall_matches_the_published_value(post_search, captions_by_image, real_data):
    """A repeated caption is ranked once, and is a positive for every image that has its text."""
    relevance = []
    for name, captions in captions_by_image.items():
        image = (real_data / "rsicd/test" / name).read_bytes()
        hits = post_search("image", files={"file": ("image", image)}, data={"alpha": 1})
        relevance.append([hit["text"] in captions for hit in hits])
    assert compute_mean_recall(relevance) == pytest.approx(17.7, abs=0.6)


def test_candidate_search_and_stored_vectors_preserve_the_top_ten(
    post_search, captions_by_image, unique_captions, real_data, clip_bundle
):
    texts, files = unique_captions[::5], [real_data / "rsicd/test" / name for name in captions_by_image]
    exact = search_image_names(post_search, texts, alpha=ALPHA, exact=True)
    assert compute_overlap_percent(search_image_names(post_search, texts, alpha=ALPHA), exact) >= 99
    assert compute_overlap_percent(exact, rank_by_all_tokens(Encoder(clip_bundle), files, texts)) >= 98
