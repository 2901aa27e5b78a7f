from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import EpochSampler, add_caption_noise


def create_examples(counts):
    return [
        Example(Path(), str(image), tuple(f"{image}:{number}" for number in range(count)))
        for image, count in enumerate(counts)
    ]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=20), st.integers(0, 9))
def test_epochs_sample_every_caption(counts, seed):
    examples = create_examples(counts)
    captions = sorted(caption for example in examples for caption in example.captions)
    assert (
        sorted(sample.caption for sample in EpochSampler(examples, "captions", seed, 0).get_samples(0, 99))
        == captions
    )
    epochs = [
        EpochSampler(examples, "images", seed, number).get_samples(0, 99) for number in range(max(counts))
    ]
    assert all(
        sorted(sample.image_index for sample in samples) == list(range(len(counts))) for samples in epochs
    )
    assert sorted({sample.caption for samples in epochs for sample in samples}) == captions
    assert all(sample.caption in sample.example.captions for samples in epochs for sample in samples)


def test_noise_permutes_the_given_fraction_of_captions():
    examples = create_examples([5] * 200)
    before, after = (
        [text for example in variant for text in example.captions]
        for variant in (examples, add_caption_noise(examples, 0.29, 42))
    )
    assert sorted(after) == sorted(before)
    assert 285 <= sum(old != new for old, new in zip(before, after, strict=True)) <= 290
    assert add_caption_noise(examples, 0, 42) == examples
    assert (
        add_caption_noise(examples, 0.29, 42)
        == add_caption_noise(examples, 0.29, 42)
        != add_caption_noise(examples, 0.29, 1)
    )
