"""Say how two pictures differ; exit with 1 if they do."""

import argparse
from pathlib import Path

from renderkit.cli.common import DIFFERENT, DONE, conclude
from renderkit.io.writing import RENDER_KIND, OutputPolicy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A")
    parser.add_argument("b", type=Path, metavar="B")
    parser.add_argument("--heatmap", type=Path, metavar="FILE", help="write a picture of where they differ")
    parser.add_argument("--overwrite", action="store_true", help="let the heatmap replace any file")


def run(options: argparse.Namespace) -> int:
    import numpy as np

    from renderkit.compare import alike, difference, psnr
    from renderkit.io.image_writer import check_writable, write_picture
    from renderkit.io.images import read_picture
    from renderkit.io.profiles import in_one_color_space

    policy = OutputPolicy(RENDER_KIND, options.overwrite, inputs=(options.a, options.b))
    if options.heatmap:
        check_writable(options.heatmap)
        policy.check(options.heatmap)
    a, b = read_picture(options.a), read_picture(options.b)
    if a.size != b.size:
        text = f"the sizes differ: {a.size[0]}x{a.size[1]} and {b.size[0]}x{b.size[1]}"
        conclude(options, {"same": False, "sizes": [a.size, b.size]}, text)
        return DIFFERENT
    a, b = alike(*in_one_color_space(a, b, (options.a, options.b)))
    found = difference(a, b)
    first, second = a.premultiplied(), b.premultiplied()
    finite = np.isfinite(first) & np.isfinite(second)
    decibels = psnr(np.where(finite, first, 0), np.where(finite, second, 0))
    if options.heatmap:
        write_picture(options.heatmap, found.heatmap(), policy)
    same = found.max_error == 0
    summary = {"same": same, "psnr": decibels, "max_error": found.max_error, "changed": found.changed}
    conclude(
        options, summary, "the same, to 8 bits" if same else f"{found.describe()}; PSNR {decibels:.2f} dB"
    )
    return DONE if same else DIFFERENT
