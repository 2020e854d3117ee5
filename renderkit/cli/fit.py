"""`renderkit fit`."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from renderkit.cli.console import open_console
from renderkit.cli.options import (
    DebugOption,
    DeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    choice_parser,
    complete_choice,
    complete_list,
    path_argument,
    path_option,
)
from renderkit.cli.usage import RAW_ARGS, TIMELAPSE_HINT
from renderkit.errors import InputError
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, TYPES

EXAMPLES = [
    "renderkit fit clip.mp4",
    "renderkit fit photo.png --bpp 0.5",
    "renderkit fit scan/ --geometry",
    "renderkit fit scan/ -o runs/scan --refine poses --timelapse",
    "renderkit fit scan/ -o runs/more --init runs/scan --set fit.lr.means=1e-4",
]

LOSSES = ("l2", "l1", "ssim")
REFINEMENTS = ("poses", "exposure")

_RUN = "Run folder"
_run_option = partial(typer.Option, rich_help_panel=_RUN)
_fit_option = partial(typer.Option, rich_help_panel="Optimisation")
_capture_option = partial(typer.Option, rich_help_panel="Captures")


# An option with the name of a key of the scene's `fit` block overrides it, and the schema validates it.
def fit(
    ctx: typer.Context,
    targets: Annotated[
        list[Path],
        path_argument(
            metavar="TARGET",
            help="An image; a video or a folder of photos, which is posed first; a capture, which has COLMAP "
            "poses or a transforms.json; or a scene with a fit block.",
        ),
    ],
    output: Annotated[
        Path | None,
        path_option(
            "--output",
            "-o",
            metavar="RUN",
            rich_help_panel=_RUN,
            help="The run folder, or with several targets the folder that holds theirs.",
            show_default="runs/NAME",
        ),
    ] = None,
    resume: Annotated[
        bool, _run_option("--resume", help="Go on from the run's checkpoint, with the run's settings.")
    ] = False,
    overwrite: Annotated[
        bool, _run_option("--overwrite", help="Replace an existing run, once the new one has finished.")
    ] = False,
    timelapse: Annotated[
        bool, _run_option("--timelapse", help="Make a video of the fit, as RUN/timelapse.mp4.")
    ] = False,
    timelapse_file: Annotated[
        Path | None,
        path_option(metavar="FILE", rich_help_panel=_RUN, help="Make that video, as this .mp4 or .gif."),
    ] = None,
    tensorboard: Annotated[
        bool, _run_option("--tensorboard", help="Log scalars and images for TensorBoard, in RUN/tensorboard.")
    ] = False,
    init: Annotated[
        Path | None,
        path_option(
            metavar="MODEL",
            rich_help_panel="Optimisation",
            help="Go on from a run, or from a splat file in the capture's coordinates.",
        ),
    ] = None,
    primitive_type: Annotated[
        str | None,
        _fit_option(
            "--type",
            metavar="TYPE",
            parser=choice_parser("type", list(TYPES)),
            autocompletion=complete_choice(TYPES),
            help=f"The primitive to fit with: {', '.join(TYPES)}.",
            show_default=f"{DEFAULT_TYPE}, or for a capture {DEFAULT_CAPTURE_TYPE}",
        ),
    ] = None,
    count: Annotated[
        str | None,
        _fit_option(metavar="N", help="How many primitives, such as 70k.", show_default="suits the target"),
    ] = None,
    steps: Annotated[
        str | None,
        _fit_option(metavar="N", help="How many steps.", show_default="suits the target and the device"),
    ] = None,
    time: Annotated[
        float | None, _fit_option(metavar="S", help="Fit the schedule into this many seconds.")
    ] = None,
    psnr: Annotated[float | None, _fit_option(metavar="DB", help="Stop early at this PSNR.")] = None,
    bpp: Annotated[
        float | None,
        _fit_option(metavar="B", help="Compress an image to B bits a pixel, such as 0.5, as RUN/image.g2d."),
    ] = None,
    loss: Annotated[
        str | None,
        _fit_option(
            metavar="TERMS",
            autocompletion=complete_list(LOSSES),
            help="l2 (an image's default, and much the fastest), l1, ssim, or a mix such as "
            "l1=0.8,ssim=0.2 (a capture's default).",
        ),
    ] = None,
    mask: Annotated[
        str | None, _fit_option(metavar="IMAGE", help="Fit only where this image is white.")
    ] = None,
    seed: Annotated[
        int | None, _fit_option(metavar="N", help="Seeds the initialisation.", show_default="0")
    ] = None,
    deterministic: Annotated[
        bool,
        _fit_option("--deterministic", help="Give the same bits on a GPU too, at some cost in speed."),
    ] = False,
    holdout: Annotated[
        str | None,
        _capture_option(
            metavar="N",
            help="Evaluate on every Nth photo and train on the rest; 0 trains on all.",
            show_default="the capture's own split, or 8",
        ),
    ] = None,
    max_side: Annotated[
        str | None,
        _capture_option(
            metavar="PIXELS", help="Downscale larger photos.", show_default="2048 on a GPU, 640 on a CPU"
        ),
    ] = None,
    sh_degree: Annotated[
        int | None,
        _capture_option(
            metavar="N",
            min=0,
            max=3,
            autocompletion=complete_choice("0123"),
            help="The degree of the spherical harmonics.",
            show_default="3",
        ),
    ] = None,
    refine: Annotated[
        str | None,
        _capture_option(
            metavar="LIST",
            autocompletion=complete_list(REFINEMENTS),
            help="Also correct each photo: poses, exposure or poses,exposure.",
        ),
    ] = None,
    geometry: Annotated[
        bool,
        _capture_option("--geometry", help="Train for true surfaces too, as `renderkit mesh` wants them."),
    ] = False,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Optimise objects until they match an image, a video or a capture."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.fit_batch import BatchConfig, fit_batch
        from renderkit.scene.schema import FitSpec
        from renderkit.scene.source import parse_overrides
        from renderkit.train.config import fit_overrides

        if timelapse and len(targets) > 1:
            _refuse_video_after_timelapse(ctx.meta[RAW_ARGS])
        overrides = parse_overrides(assignments or [])
        options = {key: value for key, value in ctx.params.items() if key in FitSpec.model_fields}
        # Without a flag, the scene or the run decides.
        options["deterministic"] = deterministic or None
        options["geometry"] = (
            geometry and not any(key.startswith("fit.geometry.") for key in overrides)
        ) or None
        flags = fit_overrides("--{}", type=primitive_type, init=init, **options)
        config = BatchConfig(
            {**overrides, **flags}, timelapse_file or timelapse, resume, overwrite, tensorboard
        )
        raise typer.Exit(fit_batch(targets, output, config, device, console))


def _refuse_video_after_timelapse(words: Sequence[str]) -> None:
    """Refuses `--timelapse FILE`, which would otherwise fit a GIF that was meant as the video's name."""
    from renderkit.io.images.formats import IMAGE_SUFFIXES
    from renderkit.io.video import is_video

    for flag, word in pairwise(words):
        if flag == "--timelapse" and not word.startswith("-") and is_video(Path(word)):
            is_target = Path(word).suffix.lower() in IMAGE_SUFFIXES or Path(word).is_file()
            other = f". To fit {word} itself, put --timelapse last" if is_target else ""
            raise InputError(f"{TIMELAPSE_HINT} {word}{other}")
