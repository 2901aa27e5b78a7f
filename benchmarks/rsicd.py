"""RSICD's test split, and the command-line arguments that the benchmarks share."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Split:
    captions_file: Path
    image_directory: Path
    captions: dict[str, list[str]]
    """By image file name."""

    @classmethod
    def read(cls, data: Path) -> Split:
        """`data` holds `captions.json` in the Karpathy layout, and the test images in `test/`."""
        images = json.loads((data / "captions.json").read_bytes())["images"]
        captions = {
            image["filename"]: [sentence["raw"].strip() for sentence in image["sentences"]]
            for image in images
            if image["split"] == "test"
        }
        return cls(data / "captions.json", data / "test", captions)

    @property
    def distinct_captions(self) -> list[str]:
        return list(dict.fromkeys(caption for captions in self.captions.values() for caption in captions))


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "rsicd", type=Path, help="a directory with RSICD's captions.json and its test images in test/"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser
