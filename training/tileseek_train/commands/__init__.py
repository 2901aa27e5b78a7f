"""The implementation of the `train`, `evaluate`, `audit` and `regions` commands."""
