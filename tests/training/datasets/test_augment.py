import numpy as np

from tileseek_train.datasets.augment import Augmentation


def test_augmentation_is_determined_by_its_generator_and_settings():
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    create_rng = np.random.default_rng
    strong = Augmentation(crop=0.5, operations=2)
    for seed in range(40):
        augmented = strong(pixels, create_rng(seed))
        assert augmented.shape == pixels.shape
        assert (augmented == strong(pixels, create_rng(seed))).all()
    assert (Augmentation(crop=1, flip=False, turn=False)(pixels, create_rng(0)) == pixels).all()
    symmetries = {
        np.rot90(mirrored, rotation_count).tobytes()
        for mirrored in (pixels, pixels[::-1])
        for rotation_count in range(4)
    }
    assert {Augmentation(crop=1)(pixels, create_rng(seed)).tobytes() for seed in range(80)} == symmetries
