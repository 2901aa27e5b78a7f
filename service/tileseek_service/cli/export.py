"""The `export` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tileseek.extras import require_extra
from tileseek_service.cli.common import MODEL_HELP, print_line

_Precision = StrEnum("_Precision", ["fp32", "fp16", "int8"])


def export_model(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The output directory.")],
    precision: Annotated[
        list[_Precision] | None,
        typer.Option(help="May be repeated.", show_default="int8 for CPUs, fp16 for GPUs"),
    ] = None,
) -> None:
    """Export a model to ONNX, and verify it against torch."""
    require_extra("cpu", "Checking an export", "onnxruntime")
    from tileseek_train.export.cache import DEFAULT_PRECISIONS, export_model

    precisions: Any = [choice.value for choice in precision] if precision else DEFAULT_PRECISIONS
    manifest = export_model(model, out, precisions).manifest
    print_line(f"Wrote {manifest.model} to {out}. Lowest cosine to torch:")
    for name, cosines in manifest.precisions.items():
        print_line(f"  {name}: image {cosines['image']:.4f}, text {cosines['text']:.4f}")
