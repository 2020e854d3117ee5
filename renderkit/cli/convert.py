"""`renderkit convert`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

import typer

from renderkit.cli.console import open_console
from renderkit.cli.conversion import Box, ConvertConfig, convert_file
from renderkit.cli.options import (
    DebugOption,
    IgnoredDeviceOption,
    JsonOption,
    QuietOption,
    choice_parser,
    complete_choice,
    path_argument,
)
from renderkit.errors import join_alternatives
from renderkit.io import DEFAULT_SPZ_AXES, SpzAxes
from renderkit.io.clouds.formats import CLOUD_OUTPUT_SUFFIXES
from renderkit.io.splats.formats import SPLAT_OUTPUT_SUFFIXES, SPLAT_SUFFIXES

EXAMPLES = [
    "renderkit convert runs/scan scan.spz",
    "renderkit convert scan.spz detail.ply --crop -1,-2,-1,1,0,1 --degree 1",
]

_BOX = "X0,Y0,Z0,X1,Y1,Z1"

_filter_option = partial(typer.Option, rich_help_panel="Filters")
_axes_option = partial(
    typer.Option, rich_help_panel="SPZ files", parser=choice_parser("axes", get_args(SpzAxes))
)


def _parse_box(text: str) -> Box:
    try:
        numbers = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) != 6 or any(map(math.isnan, numbers)):
        raise typer.BadParameter(f"expected six numbers in one word, {_BOX}, got {text!r}")
    box = Box(numbers[:3], numbers[3:])
    for axis, low, high in zip("xyz", box.lower, box.upper, strict=True):
        if low > high:
            raise typer.BadParameter(f"{axis} runs from {low:g} down to {high:g}; the order is {_BOX}")
    return box


def convert(
    source: Annotated[
        Path,
        path_argument(
            metavar="IN",
            help=f"A {join_alternatives(SPLAT_SUFFIXES)} file, a scene or run of 3D Gaussians, "
            "or a point cloud.",
        ),
    ],
    output: Annotated[
        Path,
        path_argument(
            metavar="OUT",
            help=f"Its suffix picks the format: {join_alternatives(SPLAT_OUTPUT_SUFFIXES)} for splats; "
            f"{join_alternatives(CLOUD_OUTPUT_SUFFIXES)} for a cloud.",
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    crop: Annotated[
        Box | None,
        _filter_option(
            metavar=_BOX,
            parser=_parse_box,
            help="Keep the splats or points in this box: the lowest corner, then the highest, in the "
            "coordinates that info shows for IN. inf leaves a side open.",
        ),
    ] = None,
    min_opacity: Annotated[
        float | None, _filter_option(metavar="A", min=0, max=1, help="Keep the splats at least this opaque.")
    ] = None,
    degree: Annotated[
        int | None,
        _filter_option(
            metavar="N",
            min=0,
            max=3,
            autocompletion=complete_choice("0123"),
            help="Keep the spherical harmonics up to this degree.",
            show_default="all",
        ),
    ] = None,
    spz_axes_in: Annotated[
        SpzAxes | None,
        _axes_option(
            help="The axes of an SPZ input: rub (y and z negated against PLY) or rdf (as in PLY).",
            show_default=f"what the file says, or {DEFAULT_SPZ_AXES}",
        ),
    ] = None,
    spz_axes_out: Annotated[
        SpzAxes | None, _axes_option(help="The axes of an SPZ output.", show_default=DEFAULT_SPZ_AXES)
    ] = None,
    device: IgnoredDeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Convert Gaussian splats or a point cloud to another format, and filter them."""
    with open_console(as_json, quiet, debug) as console:
        config = ConvertConfig(
            source, output, overwrite, crop, min_opacity, degree, spz_axes_in, spz_axes_out
        )
        console.print_result(*convert_file(config))
