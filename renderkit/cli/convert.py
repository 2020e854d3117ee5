"""`renderkit convert`."""

from functools import partial
from pathlib import Path
from typing import Annotated, get_args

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
    path_argument,
)
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError, join_alternatives
from renderkit.io import DEFAULT_SPZ_AXES, SpzAxes
from renderkit.io.clouds.formats import CLOUD_OUTPUT_SUFFIXES
from renderkit.io.splats.formats import SPLAT_OUTPUT_SUFFIXES, SPLAT_SUFFIXES

EXAMPLES = [
    "renderkit convert runs/scan scan.html --clean",
    "renderkit convert runs/scan scan.spz --count 500k",
    "renderkit convert scan.spz detail.ply --crop -1,-2,-1,1,0,1 --degree 1",
    "renderkit convert runs/photo photo.g2d --psnr 35",
]

_FRAMES = "scene", "capture"

_filter_option = partial(typer.Option, rich_help_panel="Filters")
_transform_option = partial(typer.Option, rich_help_panel="Coordinates")
_image_option = partial(typer.Option, rich_help_panel=".g2d images")
_axes_option = partial(
    typer.Option, rich_help_panel="SPZ files", parser=choice_parser("axes", get_args(SpzAxes))
)


def convert(
    *,
    inputs: Annotated[
        list[Path] | None,
        path_argument(
            metavar="IN",
            help=f"A {join_alternatives(SPLAT_SUFFIXES)} file, a scene or run of 3D Gaussians, or a point "
            "cloud; several are merged. For a .g2d file, an image or a fit of one.",
        ),
    ] = None,  # required, it would be called missing when OUT is, as Typer gives OUT the last word
    output: Annotated[
        Path,
        path_argument(
            metavar="OUT",
            help=f"Its suffix picks the format: {join_alternatives(SPLAT_OUTPUT_SUFFIXES)} for splats; .html "
            f"for a web page of them; {join_alternatives(CLOUD_OUTPUT_SUFFIXES)} for a cloud; "
            ".g2d for an image.",
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
    clean: Annotated[
        bool,
        _filter_option(
            "--clean",
            help="Drop floaters, needles, smears and invisible splats: by a run's training views, or else by "
            "each splat's neighbours.",
        ),
    ] = False,
    count: Annotated[
        str | None, _filter_option(metavar="N", help="Keep the N most important splats, as in 500k or 1.5M.")
    ] = None,
    crop: Annotated[
        str | None,
        _filter_option(
            metavar="X0,Y0,Z0,X1,Y1,Z1",
            help="Keep the splats or points in this box: the lowest corner, then the highest, in the "
            "coordinates that info shows for IN. inf leaves a side open.",
        ),
    ] = None,
    crop_sphere: Annotated[
        str | None,
        _filter_option(metavar="X,Y,Z,R", help="Keep those within R of a centre, in the same coordinates."),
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
    frame: Annotated[
        str,
        _transform_option(
            metavar="scene|capture",
            parser=choice_parser("frame", _FRAMES),
            autocompletion=complete_choice(_FRAMES),
            help="Write a run upright and normalised, or in its capture's coordinates, as eval takes it.",
        ),
    ] = "scene",
    scale: Annotated[
        float | None, _transform_option(metavar="S", help="Scale about the origin, after the filters.")
    ] = None,
    rotate: Annotated[
        str | None,
        _transform_option(metavar="X,Y,Z", help="Then rotate by these degrees about x, y and z, in turn."),
    ] = None,
    translate: Annotated[str | None, _transform_option(metavar="X,Y,Z", help="Then translate.")] = None,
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
    bpp: Annotated[
        float | None, _image_option(metavar="B", help="Use this many bits a pixel, such as 0.5.")
    ] = None,
    psnr: Annotated[
        float | None, _image_option(metavar="DB", help="Find the smallest file that reaches this PSNR.")
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Convert, clean and merge splats or point clouds, make a web page of splats, or compress an image."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.progress import show_progress
        from renderkit.conversion import check_conversion
        from renderkit.reconstruct.options import ConvertOptions, flag
        from renderkit.scene.source import parse_overrides

        options = ConvertOptions.parse(
            flag, overwrite=overwrite, clean=clean, count=count, crop=crop, crop_sphere=crop_sphere,
            min_opacity=min_opacity, degree=degree, frame=frame, scale=scale, rotate=rotate,
            translate=translate, spz_axes_in=spz_axes_in, spz_axes_out=spz_axes_out, bpp=bpp, psnr=psnr,
        )  # fmt: skip
        if not inputs:
            raise InputError(f"OUT is missing: name the file to write after {output}")
        conversion = check_conversion(inputs, output, options, parse_overrides(assignments or []))
        if conversion.needs_torch:
            load_torch(device)
        with show_progress(str(output), console.quiet) as progress:
            summary = conversion.run(device, progress)
        console.print_result(summary, conversion.describe(summary))
