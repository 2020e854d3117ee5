"""`renderkit eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from renderkit.cli.console import open_console
from renderkit.cli.fit import REFINEMENTS
from renderkit.cli.options import (
    DebugOption,
    DeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    complete_list,
    path_argument,
    path_option,
)
from renderkit.cli.printing import escape_controls, format_psnr
from renderkit.cli.startup import load_torch

EXAMPLES = ["renderkit eval runs/scan scan/", "renderkit eval point_cloud.ply scan/ -o views --max-side 1600"]


def eval(
    model: Annotated[
        Path, path_argument(metavar="MODEL", help="A run, or a splat file in the capture's coordinates.")
    ],
    capture: Annotated[
        Path,
        path_argument(
            metavar="CAPTURE",
            help="A folder with COLMAP poses or a transforms.json; or the video that the run posed.",
        ),
    ],
    output: Annotated[
        Path | None,
        path_option("--output", "-o", metavar="FOLDER", help="Write each photo beside its render."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let those images replace any file.")
    ] = False,
    holdout: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Score every Nth photo.",
            show_default="the run's; the capture's own split; or 8",
        ),
    ] = None,
    max_side: Annotated[
        str | None,
        typer.Option(
            metavar="PIXELS",
            help="Downscale larger photos.",
            show_default="the run's; 2048 on a GPU, 640 on a CPU",
        ),
    ] = None,
    refine: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            autocompletion=complete_list(REFINEMENTS),
            help="First align each photo to the frozen model: poses, exposure or poses,exposure.",
        ),
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Score a run or a splat file on a capture's held-out photos."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.scene.source import parse_overrides
        from renderkit.train.config import fit_overrides
        from renderkit.train.run.posing import posed_capture
        from renderkit.train.run.preflight import check_eval

        flags = fit_overrides("--{}", holdout=holdout, max_side=max_side, refine=refine)
        capture = posed_capture(model, capture)
        source = check_eval(model, capture, output, parse_overrides(assignments or []) | flags)
        load_torch(device)
        from renderkit.ops.native import choose_device
        from renderkit.train.score_model import score_model

        summary = score_model(source, model, capture, output, overwrite, choose_device(device))
        names = [
            escape_controls(" ".join(filter(None, [view["name"], view.get("face")])))
            for view in summary["views"]
        ]
        for name, view in zip(names, summary["views"], strict=True):
            console.info(f"{name:<{max(map(len, names))}}  {_format_scores(view)}")
        photos = f"{len(names):,} {'held-out' if summary['held_out'] else 'training'} photo(s)"
        refined = f", with refined {' and '.join(kinds)}" if (kinds := summary["settings"]["refine"]) else ""
        images = f"; the images are in {output}" if output else "; -o FOLDER shows each beside its render"
        console.print_result(summary, f"{model}: {_format_scores(summary)} on {photos}{refined}{images}")


def _format_scores(scores: dict[str, Any]) -> str:
    corrected = f" ({format_psnr(scores['psnr_corrected'])} corrected)" if "psnr_corrected" in scores else ""
    return f"{format_psnr(scores['psnr'])}{corrected}, SSIM {scores['ssim']:.4f}"
