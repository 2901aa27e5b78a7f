"""The default captions of an index. They are model-written scene descriptions."""

from importlib.resources import files


def read_scene_descriptions() -> list[str]:
    return files("tileseek.captions").joinpath("scenes.txt").read_text(encoding="utf-8").splitlines()
