"""`renderkit render`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from renderkit.cli.console import Console, open_console
from renderkit.cli.options import (
    DebugOption,
    DeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    choice_parser,
    complete_list,
    path_argument,
    path_option,
    positive_parser,
)
from renderkit.cli.render_plan import DEFAULT_FPS, FULL_TURN, OUTPUTS, RenderConfig, RenderPlan, plan_render
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.ranks import Ranks

EXAMPLES = [
    "renderkit render scene.yaml -o scene.png --size 1280x800",
    "renderkit render scan.ply --orbit 6 --outputs color,depth",
    "renderkit render runs/scan --orbit 6 --elevation 30",
]

_OUTPUT = "Output"
_output_option = partial(typer.Option, rich_help_panel=_OUTPUT)
_video_option = partial(typer.Option, rich_help_panel="Video")


class Size(NamedTuple):
    """An image's size in pixels. Typer would read a plain tuple as two words."""

    width: int
    height: int


def _parse_size(text: str) -> Size:
    from renderkit.limits import check_image_size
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


def _check_swing(text: str) -> str:
    if text != FULL_TURN:
        positive_parser(f"more than 0 and at most 360 degrees, or {FULL_TURN}", maximum=360)(text)
    return text


def render(
    scene: Annotated[
        Path,
        path_argument(
            metavar="SCENE", help="A YAML file, run, model, .g2d image, splat file, cloud or volume."
        ),
    ],
    output: Annotated[
        Path | None,
        path_option(
            "--output",
            "-o",
            metavar="FILE",
            rich_help_panel=_OUTPUT,
            help="A .png, .jpg, .webp, .tif (16-bit) or .exr (float) image. For a camera path a .mp4, "
            "a .gif, or numbered images such as frames/%04d.png.",
            show_default="out.png, or out.mp4 with --orbit",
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
    """Render a scene to an image or a video."""
    with open_console(as_json, quiet, debug) as console:
        if size and scale:
            raise InputError("--scale: not allowed with --size")
        config = RenderConfig(
            scene, assignments or [], output, outputs.split(","), overwrite, orbit, swing, elevation, fps
        )
        _run(plan_render(config), size, scale, device, console)


def _run(
    plan: RenderPlan, size: Size | None, scale: float | None, device_name: str, console: Console
) -> None:
    load_torch(device_name)
    import torch

    from renderkit.cli.render_writers import write_still, write_video
    from renderkit.scene.build import build_scene
    from renderkit.scene.module import resolve_size

    ranks = Ranks.from_env()
    console.quiet |= not ranks.is_main
    with ranks.process_group(device_name) as device, torch.no_grad():
        scene = build_scene(plan.source, device)
        width, height = image_size = resolve_size(scene.size, size, scale)
        if plan.timeline:
            stats = write_video(scene, image_size, device, plan, ranks, console.quiet)
        elif ranks.is_main:
            stats = write_still(scene, image_size, plan)
    if not ranks.is_main:
        return
    names = {name: str(path) for name, path in plan.files.items()}
    summary = {"output": next(iter(names.values())), "outputs": names, "size": image_size}
    length = f"{plan.timeline.frames:,} frames of " if plan.timeline else ""
    text = f"{', '.join(names.values())}: {length}{width}x{height} on {device}"
    console.print_result({**summary, "device": str(device), **stats}, text)
