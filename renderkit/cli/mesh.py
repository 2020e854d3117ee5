"""`renderkit mesh`."""

from pathlib import Path
from typing import Annotated, Any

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
    path_option,
)
from renderkit.cli.startup import load_torch

EXAMPLES = [
    "renderkit mesh runs/scan -o scan.glb",
    "renderkit mesh runs/scan -o scan.obj --faces 50k",
    "renderkit mesh runs/scan -o scan.ply --frame capture",
]

_FRAMES = "scene", "capture"


def mesh(
    run: Annotated[
        Path, path_argument(metavar="RUN", help="A run, best from fit --geometry; or any 3D scene or model.")
    ],
    output: Annotated[
        Path,
        path_option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .glb or .obj with a texture, or a .ply with vertex colours.",
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
    faces: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Decimate to at most N faces, as in 50k.",
            show_default="200k with a texture, or else 1M",
        ),
    ] = None,
    frame: Annotated[
        str,
        typer.Option(
            metavar="scene|capture",
            parser=choice_parser("frame", _FRAMES),
            autocompletion=complete_choice(_FRAMES),
            help="Write it upright and normalised, or in its capture's coordinates and unit.",
        ),
    ] = "scene",
    crop: Annotated[
        str | None,
        typer.Option(
            metavar="X0,Y0,Z0,X1,Y1,Z1",
            help="Mesh this box of the scene's coordinates: the lowest corner, then the highest. inf "
            "leaves a side open.",
            show_default="the subject's",
        ),
    ] = None,
    keep_backdrop: Annotated[
        bool, typer.Option("--keep-backdrop", help="Keep a flat colour that reaches the photos' borders.")
    ] = False,
    voxel_size: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            help="The side of a voxel, in the scene's units.",
            show_default="about a pixel at the subject",
        ),
    ] = None,
    texture_size: Annotated[
        int | None,
        typer.Option(
            metavar="PIXELS",
            help="The texture's side; 0 gives vertex colours instead.",
            show_default="suits the photos",
        ),
    ] = None,
    capture: Annotated[
        Path | None, path_option(metavar="FOLDER", help="The run's capture, for its masks, if it has moved.")
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Fuse a run's surface into a coloured triangle mesh."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.progress import show_progress
        from renderkit.meshing import Meshing
        from renderkit.reconstruct.mesh.options import MeshOptions
        from renderkit.reconstruct.options import flag
        from renderkit.scene.source import parse_overrides

        options = MeshOptions.parse(
            flag,
            overwrite=overwrite,
            faces=faces,
            frame=frame,
            crop=crop,
            keep_backdrop=keep_backdrop,
            voxel_size=voxel_size,
            texture_size=texture_size,
        )
        meshing = Meshing.check(run, output, capture, options, parse_overrides(assignments or []))
        load_torch(device)
        with show_progress(str(output), console.quiet) as progress:
            summary = meshing.run(device, progress)
        console.print_result(summary, _describe(summary))
        if color := summary["backdrop"]:
            console.info(f"A backdrop of {color} was left out; --keep-backdrop keeps it.")
        if not summary["from_photos"]:
            console.info(
                "It has no cameras of a capture, so it was seen from all around; a run's mesh is better."
            )
        elif not summary["geometry"]:
            console.warning(f"{run}: was fitted without --geometry, which gives 3D Gaussians a truer surface")


def _describe(summary: dict[str, Any]) -> str:
    size, crop = summary["texture_size"], ",".join(f"{value:.3g}" for value in summary["crop"])
    decimated = f" (of {summary['fused_faces']:,})" if summary["faces"] < summary["fused_faces"] else ""
    return (
        f"{', '.join(summary['files'])}: {summary['faces']:,} faces{decimated} with "
        f"{f'a {size}x{size} texture' if size else 'vertex colours'}, from {summary['views']:,} views in "
        f"{summary['seconds']:.1f} s on {summary['device']}, less {summary['islands']:,} small island(s), "
        f"with --crop {crop} --voxel-size {summary['voxel_size']:.3g}"
    )
