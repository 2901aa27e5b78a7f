"""Derived splits. They depend only on image names and scenes, so `train` and `evaluate` derive the same ones."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from tileseek.captions.records import Split
from tileseek.errors import DataError

HOLDOUT_FRACTION = 0.1

_log = logging.getLogger(__name__)

# Matches `_tile12`, `_x0_y512`, `_r3c4` and `_0_512`, but not a single number: `airport_12` is image 12 of a class.
_TILE_POSITION_PATTERN = re.compile(
    r"(?:^|[_\- .]+)(?:(?:tile|patch|chip|crop)(?:[_\-]?\d+)+"
    r"|(?:[xyrc]|row|col)[_\-]?\d+[_\-]?(?:[xyrc]|row|col)[_\-]?\d+|\d+(?:[_\-]+\d+)+)$"
)


def infer_scene(name: str) -> str:
    """Return the file stem without its tile position, or the parent directory's name if nothing remains.

    >>> [infer_scene(name) for name in ("a/p07_0_512.png", "delft/tile_3.png", "airport_12.jpg")]
    ['p07', 'delft', 'airport_12']
    """
    path = PurePosixPath(name.lower())
    return _TILE_POSITION_PATTERN.sub("", path.stem) or path.parent.name or path.stem


def assign_holdout_splits(scenes: Mapping[str, str | None], splits: Sequence[Split]) -> dict[str, Split]:
    """Assign about `HOLDOUT_FRACTION` of the images to each of `splits`, by whole scenes, and the rest to `train`.

    `scenes` maps each image name to its scene in the caption file, or to None.
    """
    groups = defaultdict(list)
    for name, scene in scenes.items():
        groups[scene or infer_scene(name)].append(name)
    if len(scenes) <= len(splits):
        raise DataError(f"{len(scenes)} images are too few to split into train, {', '.join(splits)}.")
    if len(groups) <= len(splits):
        _log.warning(
            "The images come from too few scenes (%s) to hold any out, so they are split individually. "
            "Adjacent tiles will be in different splits, which inflates the scores.",
            ", ".join(groups),
        )
        groups = defaultdict(list, {name: [name] for name in scenes})

    unassigned = dict.fromkeys(sorted(groups, key=lambda scene: hashlib.sha256(scene.encode()).digest()))
    target_count = max(1, round(HOLDOUT_FRACTION * len(scenes)))
    assigned: dict[str, Split] = dict.fromkeys(scenes, "train")
    for split_index, split in enumerate(splits):
        selected: list[str] = []
        image_count, max_scene_count = 0, len(unassigned) - len(splits[split_index:])
        for scene in unassigned:
            if (
                image_count < target_count
                and image_count + len(groups[scene]) <= 1.5 * target_count
                and len(selected) < max_scene_count
            ):
                selected.append(scene)
                image_count += len(groups[scene])
        for scene in selected or [min(unassigned, key=lambda scene: len(groups[scene]))]:
            del unassigned[scene]
            assigned.update(dict.fromkeys(groups[scene], split))
    return assigned
