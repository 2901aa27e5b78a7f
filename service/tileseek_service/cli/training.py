"""The `train`, `evaluate`, `audit` and `regions` commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tileseek.extras import require_extra
from tileseek_service.cli.common import MODEL_HELP, DeviceOption, JsonOption, print_json, print_line

_DataOption = Annotated[
    Path, typer.Option(metavar="FILE", help="The captions: JSON, JSONL, CSV, TSV or precomp text.")
]
_ImagesOption = Annotated[Path, typer.Option(metavar="DIR", help="The image directory.")]
_InitialModelOption = Annotated[
    str | None,
    typer.Option(
        help="A preset, an open_clip architecture/tag or a training run to start from.",
        show_default="remoteclip, or clip if it cannot be downloaded",
    ),
]
_ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The method's settings: TOML, YAML or JSON.")
]
_SkipMissingOption = Annotated[
    bool, typer.Option("--skip-missing", help="Skip missing and unreadable images.")
]


def train_model(
    data: _DataOption,
    images: _ImagesOption,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's output directory.")],
    method: Annotated[
        Literal["combined", "clip", "rrsitr", "mps-clip", "trisim"], typer.Option(help="The training method.")
    ] = "combined",
    model: _InitialModelOption = None,
    epochs: Annotated[int | None, typer.Option(metavar="N", show_default="10")] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", show_default="depends on the dataset's size")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", show_default="0")] = None,
    noise: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="Shuffle this fraction of the training captions, 0 to 1."),
    ] = None,
    config: _ConfigOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the run in --out.")] = False,
    skip_missing: _SkipMissingOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Fine-tune a model on images with captions."""
    require_extra("train", "Training")
    from tileseek_train.commands import train

    best = train.train_model(
        method,
        data,
        images,
        out,
        model=model,
        config_file=config,
        overrides={"epochs": epochs, "batch_size": batch_size, "seed": seed, "noise": noise},
        resume=resume,
        device=device,
        skip_missing=skip_missing,
    )
    if best:
        model = f"the model of epoch {best.epoch}" + " with hubness correction" * best.hubness
        print_line(f"{out} holds {model}: validation mR {best.mr:.2f} at α = {best.alpha:g}.")


def evaluate_model(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: _DataOption,
    images: _ImagesOption,
    split: Annotated[str, typer.Option(help="train, val, test or all.")] = "test",
    alpha: Annotated[
        list[float] | None,
        typer.Option(
            metavar="A",
            help="The global score's weight. May be repeated; each value gives a row.",
            show_default="the model's",
        ),
    ] = None,
    as_json: JsonOption = False,
    skip_missing: _SkipMissingOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Measure a model's recall, image to text and text to image."""
    from tileseek_train.commands import evaluate

    results = evaluate.evaluate_model(
        model, data, images, split, alpha or (), device=device, skip_missing=skip_missing
    )
    if not as_json:
        print_line(
            "".join(
                f"{title:>9}" for title in ("α", "I→T R@1", "R@5", "R@10", "T→I R@1", "R@5", "R@10", "mR")
            )
        )
    for weight, recalls in results.items():
        if as_json:
            print_json(recalls.as_dict())
        else:
            print_line(
                f"{weight:9g}"
                + "".join(f"{value:9.2f}" for value in recalls.as_dict().values())
                + f" ± {recalls.margin:.1f}"
            )


def audit_dataset(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: _DataOption,
    images: _ImagesOption,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new directory for the HTML report and the tables.")
    ],
    skip_missing: _SkipMissingOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Rank captions by how likely they are wrong, and list the images that are in two splits."""
    require_extra("cpu", "An audit")
    from tileseek_train.audit.report import HTML_FILE
    from tileseek_train.commands import audit

    pairs, duplicates = audit.audit_dataset(
        model, data, images, out, device=device, skip_missing=skip_missing
    )
    print_line(
        f"Ranked {len(pairs):,} pairs, and found {len(duplicates):,} duplicates across splits. Open {out / HTML_FILE}."
    )


def preview_regions(
    data: _DataOption,
    images: _ImagesOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The output image, such as regions.png.")],
    count: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="The number of images.")] = 8,
    model: _InitialModelOption = None,
    config: _ConfigOption = None,
    skip_missing: _SkipMissingOption = False,
    device: DeviceOption = "auto",
) -> None:
    """Draw the keyword regions that mps-clip would train on, for a few images."""
    require_extra("train", "Finding regions")
    from tileseek_train.commands.regions import write_region_preview

    write_region_preview(
        data, images, out, count, model=model, config_file=config, device=device, skip_missing=skip_missing
    )
    print_line(f"Wrote {out}.")
