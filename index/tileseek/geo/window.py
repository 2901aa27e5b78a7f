"""Pixel windows."""

from typing import NamedTuple


class Window(NamedTuple):
    """A rectangle in source pixels."""

    col: int
    row: int
    width: int
    height: int
