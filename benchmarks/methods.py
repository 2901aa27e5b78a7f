"""Train each method from OpenAI's ViT-B/32 on the same data, and score it on the test split through an index.

An existing run in `--runs` is resumed, or only scored if it has finished, so the command can be interrupted.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import TILESEEK_COMMAND, Command, print_table, run_command
from benchmarks.published import PUBLISHED
from tests.support.index_recall import compute_index_recalls
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.export.cache import get_or_export_bundle

_EPOCHS = {"zero-shot": 0, "clip": 5, "rrsitr": 5, "mps-clip": 4, "trisim": 7, "combined": 7}
"""Each takes about 40 minutes on two cores with all of RSICD."""

_COLUMNS = ("Method", "Backbone", "Epochs", "Minutes", "α", "I→T R@1 / 5 / 10", "T→I R@1 / 5 / 10", "mR")


def train_and_measure_minutes(directory: Path, options: Command) -> float:
    """Return the training time summed over invocations. An invocation that was killed with SIGKILL is not counted."""
    seconds_file = directory.with_name(f"{directory.name}.seconds")
    done_file = directory.with_name(f"{directory.name}.done")
    seconds, started = float(seconds_file.read_text()) if seconds_file.exists() else 0, time.perf_counter()
    if not done_file.exists():
        try:
            run_command(
                [*TILESEEK_COMMAND, "train", "--model", "clip", "--out", directory, "--resume", *options]
            )
            done_file.touch()
        finally:
            seconds += time.perf_counter() - started
            seconds_file.write_text(str(seconds))
    return seconds / 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, nargs=2, required=True, metavar=("CAPTIONS", "IMAGES"))
    parser.add_argument(
        "--test", type=Path, nargs=2, metavar=("CAPTIONS", "IMAGES"), help="by default as --train"
    )
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the runs on this data")
    parser.add_argument("--methods", nargs="+", choices=_EPOCHS, default=list(_EPOCHS))
    parser.add_argument("--epochs", type=int, help="by default, each method's own for 40 minutes on RSICD")
    parser.add_argument("--noise", default="0", help="the fraction of training captions to shuffle")
    parser.add_argument("--beside", choices=PUBLISHED, help="add the published results for this dataset")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    (captions, images) = arguments.train
    test_examples = CaptionDataset(*(arguments.test or arguments.train)).get_split("test")
    options = [
        "--data",
        captions,
        "--images",
        images,
        "--noise",
        arguments.noise,
        "--device",
        arguments.device,
    ]
    rows: list[Sequence[object]] = []
    for method in arguments.methods:
        model, cost_columns = "clip", ["", ""]
        if method != "zero-shot":
            epochs = arguments.epochs or _EPOCHS[method]
            directory = arguments.runs / f"{method}-epochs-{epochs}-noise-{arguments.noise}"
            minutes = train_and_measure_minutes(directory, ["--method", method, "--epochs", epochs, *options])
            model, cost_columns = str(directory), [epochs, f"{minutes:.0f}"]
        bundle = get_or_export_bundle(model)
        recalls = compute_index_recalls(bundle, test_examples, arguments.device)
        *values, mean = (f"{value:.2f}" for value in recalls.as_dict().values())
        scores = " / ".join(values[:3]), " / ".join(values[3:]), f"{mean} ± {recalls.margin:.1f}"
        rows.append([f"`{method}`", "OpenAI", *cost_columns, f"{bundle.manifest.alpha:g}", *scores])
        print(*rows[-1], file=sys.stderr, flush=True)
    for name, backbone, *published in PUBLISHED.get(arguments.beside, ()):
        rows.append([f"*{name}*", backbone, "", "", "", *published])
    print_table(_COLUMNS, rows)


if __name__ == "__main__":
    main()
