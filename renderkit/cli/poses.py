"""`renderkit poses`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from renderkit.cli.console import open_console
from renderkit.cli.options import (
    DebugOption,
    IgnoredDeviceOption,
    JsonOption,
    QuietOption,
    path_argument,
    path_option,
)

EXAMPLES = ["renderkit poses clip.mp4 -o scan", "renderkit poses photos/ -o scan"]


def poses(
    source: Annotated[Path, path_argument(metavar="SOURCE", help="A video, or a folder of photos.")],
    output: Annotated[
        Path, path_option("--output", "-o", metavar="CAPTURE", help="The folder for images/ and sparse/0/.")
    ],
    frames: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many frames to take from a video.", show_default="suits its motion"
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a capture that this command wrote.")
    ] = False,
    device: IgnoredDeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Find the camera poses of a video or of photos, and write them as a COLMAP capture."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.progress import show_progress
        from renderkit.reconstruct.poses.api import poses as make_poses

        with show_progress(source.name or str(source), console.quiet) as report:
            summary = make_poses(source, output, frames=frames, overwrite=overwrite, progress=report)
        console.print_result(summary, format_poses(summary))


def format_poses(summary: dict[str, Any]) -> str:
    return (
        f"{summary['output']}: placed {summary['placed']:,} of {summary['frames']:,} images, with "
        f"{summary['points']:,} points and a reprojection error of {summary['reprojection_error']:.2f} px"
        + (" (posed earlier)" if summary["reused"] else f", in {summary['seconds']:.0f} s")
    )
