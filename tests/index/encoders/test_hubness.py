"""The hubness bias formula."""

import numpy as np

from tileseek.encoders.hubness import Hubness


def test_bias_matches_manual_calculation():
    axes = np.eye(2, dtype=np.float32)
    correction = Hubness.fit(axes, axes[:1], 10)  # The images' soft maxima are 1 and 0.
    np.testing.assert_allclose(
        correction.compute_biases("image", np.float32([[0.8, 0.6]])), [0.5 - 0.8], atol=1e-6
    )
    np.testing.assert_allclose(correction.compute_biases("text", -axes[1:]), [1], atol=1e-5)
