"""`renderkit render`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from renderkit.cli.console import open_console
from renderkit.cli.options import (
    DebugOption,
    DeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    check_path,
    choice_parser,
    complete_list,
    path_argument,
    positive_parser,
)
from renderkit.limits import check_image_size, check_time
from renderkit.rendering.config import DEFAULT_FPS, FULL_TURN, NAME_PLACEHOLDER, OUTPUTS, RenderConfig

EXAMPLES = [
    "renderkit render scene.yaml -o scene.png --size 1280x800",
    "renderkit render scan.ply --orbit 6 --outputs color,depth",
    "renderkit render runs/scan --orbit 6 --elevation 30",
    "renderkit render a.yaml b.yaml --at 1.5 -o stills/",
    "renderkit render scene.yaml --cameras sphere:200 -o data/",
]

_OUTPUT = "Output"
_output_option = partial(typer.Option, rich_help_panel=_OUTPUT)
_video_option = partial(typer.Option, rich_help_panel="Video")


class Size(NamedTuple):
    """An image's size in pixels. Typer would read a plain tuple as two words."""

    width: int
    height: int


def _parse_size(text: str) -> Size:
    from renderkit.primitives.fields import parse_size

    try:
        size = Size(*parse_size(text))
        check_image_size(*size, "--size")
    except ValueError as error:
        raise typer.BadParameter(str(error).removeprefix("--size: ")) from None
    return size


def _normalize_outputs(text: str) -> str:
    return ",".join(map(choice_parser("output", OUTPUTS), text.split(",")))


def _parse_elevation(text: str) -> float:
    with suppress(ValueError):
        if -90 <= float(text) <= 90:
            return float(text)
    raise typer.BadParameter(f"expected -90 to 90 degrees, got {text!r}")


def _parse_time(text: str) -> float:
    try:
        return check_time(float(text.strip().removesuffix("s")))
    except ValueError:
        raise typer.BadParameter(f"expected a number of seconds, 0 or more, got {text!r}") from None


def _check_swing(text: str) -> str:
    if text != FULL_TURN:
        positive_parser(f"more than 0 and at most 360 degrees, or {FULL_TURN}", maximum=360)(text)
    return text


def _looks_like_output(path: Path) -> bool:
    from renderkit.io.images.formats import WRITABLE_SUFFIXES
    from renderkit.io.video import VIDEO_SUFFIXES

    return path.suffix.lower() in WRITABLE_SUFFIXES + VIDEO_SUFFIXES or not (path.suffix or path.exists())


def render(
    ctx: typer.Context,
    scenes: Annotated[
        list[Path],
        path_argument(
            metavar="SCENE", help="YAML files, runs, models, .g2d images, splat files, clouds or volumes."
        ),
    ],
    output: Annotated[
        str | None,
        _output_option(
            "--output",
            "-o",
            metavar="FILE",
            parser=check_path,
            help="A .png, .jpg, .webp, .tif (16-bit) or .exr (float) image. For a sequence a .mp4, a .gif, "
            "or numbered images such as frames/%04d.png, which get a transforms.json. Or a folder. "
            f"{NAME_PLACEHOLDER} stands for the scene's name.",
            show_default="out.png; out.mp4 with --orbit; out/ with --cameras or several scenes",
        ),
    ] = None,
    size: Annotated[
        Size | None,
        _output_option(metavar="WxH", parser=_parse_size, help="Render the same scene at this size."),
    ] = None,
    scale: Annotated[
        float | None,
        _output_option(
            metavar="F", parser=positive_parser("a positive number"), help="Render it at F times its size."
        ),
    ] = None,
    at: Annotated[
        float | None,
        _output_option(
            metavar="SECONDS",
            parser=_parse_time,
            help="Render the scene as it is at this time along its keyframes.",
        ),
    ] = None,
    cameras: Annotated[
        str | None,
        _output_option(
            metavar="CAMERAS",
            parser=check_path,
            help="Render an image for each camera of a capture or of a run's cameras.json, or for N views "
            "from all round or from above: sphere:N or hemisphere:N.",
        ),
    ] = None,
    elevation: Annotated[
        float | None,
        _output_option(
            metavar="DEGREES",
            parser=_parse_elevation,
            help="Move the camera about its pivot, to this angle above the horizontal.",
        ),
    ] = None,
    outputs: Annotated[
        str,
        _output_option(
            metavar="LIST",
            parser=_normalize_outputs,
            autocompletion=complete_list(OUTPUTS),
            help="Any of color, alpha, depth, surface_depth and normal, with commas. All but color go "
            "beside FILE, as in out.depth.png.",
        ),
    ] = "color",
    overwrite: Annotated[
        bool, _output_option("--overwrite", help="Replace a file that is not an earlier render.")
    ] = False,
    orbit: Annotated[
        float | None,
        _video_option(
            metavar="SECONDS",
            parser=positive_parser("a positive number of seconds"),
            help="Make a video of one orbit about the subject.",
        ),
    ] = None,
    swing: Annotated[
        str | None,
        _video_option(
            metavar="DEGREES",
            parser=_check_swing,
            help=f"With --orbit, go to and fro over this angle, or with '{FULL_TURN}' all the way round.",
            show_default=f"the camera's swing, or {FULL_TURN}",
        ),
    ] = None,
    fps: Annotated[
        float | None, _video_option(metavar="N", help="Frames a second.", show_default=f"{DEFAULT_FPS:g}")
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Render scenes to images, videos or data sets."""
    if len(scenes) > 1 and not output and _looks_like_output(scenes[-1]):
        ctx.fail(f"Got unexpected extra argument ({scenes[-1]})")
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.render_batch import render_batch
        from renderkit.scene.source import parse_overrides

        degrees = swing if swing in (None, FULL_TURN) else float(swing)
        config = RenderConfig(
            outputs=outputs.split(","),
            size=size,
            scale=scale,
            at=at,
            cameras=cameras,
            orbit=orbit,
            swing=degrees,
            elevation=elevation,
            fps=fps,
            overwrite=overwrite,
            prefix="--",
        )
        code = render_batch(scenes, output, config, parse_overrides(assignments or []), device, console)
    if code:
        raise typer.Exit(code)
