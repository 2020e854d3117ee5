"""`renderkit info`."""

from pathlib import Path
from typing import Annotated

from renderkit.cli.console import open_console
from renderkit.cli.options import (
    DebugOption,
    IgnoredDeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    path_argument,
)

EXAMPLES = ["renderkit info scan.ply", "renderkit info scene.yaml --set image.size=64x64 --json"]


def info(
    file: Annotated[Path, path_argument(metavar="FILE", help="The file, or a capture's or run's folder.")],
    assignments: SetOption = None,
    device: IgnoredDeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Describe an image, a .g2d file, splats, a cloud, a volume, a capture, a scene, a run or a model."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.cli.describe import describe_file

        console.print_result(*describe_file(file, assignments or []))
