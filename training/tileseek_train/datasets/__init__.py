"""Image-caption datasets: path resolution, validation, splits, sampling and augmentation."""
