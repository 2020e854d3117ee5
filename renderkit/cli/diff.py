"""`renderkit diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from renderkit.cli.console import open_console
from renderkit.cli.errors import ExitCode
from renderkit.cli.options import (
    DebugOption,
    IgnoredDeviceOption,
    JsonOption,
    QuietOption,
    path_argument,
    path_option,
)

EXAMPLES = ["renderkit diff before.png after.png --heatmap error.png"]


def diff(
    first: Annotated[Path, path_argument(metavar="A", help="An image.")],
    second: Annotated[Path, path_argument(metavar="B", help="The image to compare it with.")],
    heatmap: Annotated[
        Path | None, path_option(metavar="FILE", help="Write an image of where they differ.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let the heatmap replace any file.")] = False,
    device: IgnoredDeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Say how two images differ; exit with 1 if they do."""
    with open_console(as_json, quiet, debug) as console:
        summary, text = _compare(first, second, heatmap, overwrite)
        console.print_result(summary, text)
    raise typer.Exit(ExitCode.OK if summary["same"] else ExitCode.IMAGES_DIFFER)


def _compare(first: Path, second: Path, heatmap: Path | None, overwrite: bool) -> tuple[dict[str, Any], str]:
    """Compares two image files, and returns the summary and its text."""
    import numpy as np

    from renderkit.compare import difference, match_channels, psnr
    from renderkit.io.images.formats import check_writable
    from renderkit.io.images.profiles import to_common_color_space
    from renderkit.io.images.reader import read_image
    from renderkit.io.images.writer import write_image
    from renderkit.io.writing import RENDER_KIND, OutputPolicy

    policy = OutputPolicy(RENDER_KIND, overwrite, inputs=(first, second))
    if heatmap:
        check_writable(heatmap)
        policy.check(heatmap)
    a, b = read_image(first), read_image(second)
    if a.size != b.size:
        text = f"the sizes differ: {a.size[0]}x{a.size[1]} and {b.size[0]}x{b.size[1]}"
        return {"same": False, "sizes": [a.size, b.size]}, text
    a, b = match_channels(*to_common_color_space(a, b, (first, second)))
    error = difference(a, b)
    pixels_a, pixels_b = a.premultiply(), b.premultiply()
    finite = np.isfinite(pixels_a) & np.isfinite(pixels_b)
    psnr_db = psnr(np.where(finite, pixels_a, 0), np.where(finite, pixels_b, 0))
    if heatmap:
        write_image(heatmap, error.heatmap(), policy)
    same = error.max_error == 0
    summary = {"same": same, "psnr": psnr_db, "max_error": error.max_error, "changed": error.changed_fraction}
    return summary, "the same, to 8 bits" if same else f"{error.describe()}; PSNR {psnr_db:.2f} dB"
