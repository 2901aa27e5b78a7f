"""Generated image archives, and helpers that inspect an index."""

import os
import sqlite3
from contextlib import closing

import numpy as np
from PIL import Image

from tileseek import Index


def write_image(path, seed, size=(96, 96)):
    """Write smooth random noise that is unique to `seed`, with a fixed past modification time per seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(20, 235, (size[1] // 16 + 1, size[0] // 16 + 1, 3), np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR).save(path)
    os.utime(path, (1_700_000_000 + seed,) * 2)
    return path


def write_archive(directory, count, first=0):
    return [write_image(directory / f"{seed}.png", seed) for seed in range(first, first + count)]


def read_tile_vectors(index_directory):
    """Return the vectors of every live tile by (source, col, row, width, height), read directly from SQLite."""
    query = """
        SELECT roots.name || '/' || path, col, row, tiles.width, tiles.height, vectors FROM tiles
        JOIN sources ON sources.id = source JOIN roots ON roots.id = root
        JOIN generations ON generations.id = tiles.generation WHERE role = 'live'
    """
    with closing(sqlite3.connect(f"file:{index_directory}/tileseek.sqlite?mode=ro", uri=True)) as db:
        return {tuple(row[:5]): np.frombuffer(row[5], "<i2") / 32767 for row in db.execute(query)}


def list_source_names(index_directory):
    return sorted({key[0] for key in read_tile_vectors(index_directory)})


def assert_same_tiles(index_directory, expected_directory):
    actual, expected = read_tile_vectors(index_directory), read_tile_vectors(expected_directory)
    assert actual.keys() == expected.keys()
    for key, vectors in actual.items():
        np.testing.assert_allclose(vectors, expected[key], atol=2e-3)


def get_counts(report):
    """Return the report's non-zero source counts."""
    fields = report.model_dump(exclude={"tiles"}) | {"failed": len(report.failed)}
    return {name: count for name, count in fields.items() if count}


def get_tile_ids(index_directory):
    """The sorted tile ids of each source, by its name, from a search."""
    tile_ids = {}
    with Index.open(index_directory) as index:
        for hit in sorted(index.search_text("anything", 1000, distinct=False), key=lambda hit: hit.id):
            tile_ids.setdefault(hit.source, []).append(hit.id)
    return tile_ids


def execute_sql(index_directory, statement):
    with closing(sqlite3.connect(index_directory / "tileseek.sqlite")) as db, db:
        db.execute(statement)
