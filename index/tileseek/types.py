"""Array type aliases."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
RowIds = NDArray[np.int64]
Pixels = NDArray[np.uint8]
"""(height, width, 3) RGB, or a batch of such images."""
