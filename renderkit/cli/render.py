"""Draw a scene to a picture."""

import argparse
import time
from pathlib import Path

from renderkit.cli.common import DONE, add_set_option, conclude
from renderkit.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scene", type=Path, metavar="SCENE", help="a YAML file, a run folder or a model file")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("out.png"),
        metavar="FILE",
        help="a .png, .jpg, .webp, .tif (16-bit) or .exr (float) file; default: out.png",
    )
    sizing = parser.add_mutually_exclusive_group()
    sizing.add_argument("--size", metavar="WxH", help="draw the same scene at this size")
    sizing.add_argument("--scale", type=float, metavar="F", help="draw it at F times its size")
    add_set_option(parser, "image.background=white")


def run(options: argparse.Namespace) -> int:
    from renderkit.io.images import check_writable, write_picture
    from renderkit.limits import check_size
    from renderkit.primitives.fields import split_size
    from renderkit.scene.source import parse_overrides, read_source

    check_writable(options.output)
    try:
        size = split_size(options.size)
    except ValueError as error:
        raise InputError(f"--size: {error}") from None
    if size:
        check_size(size[0], size[1], "--size")
    source = read_source(options.scene, parse_overrides(options.set))
    source.require_values()

    from renderkit.ops.native import choose_device
    from renderkit.scene.build import build_scene
    from renderkit.scene.module import draw_picture

    device = choose_device(options.device)
    scene = build_scene(source, device)
    began = time.perf_counter()
    picture = draw_picture(scene, size=size, scale=options.scale)
    seconds = time.perf_counter() - began
    write_picture(options.output, picture)
    summary = {
        "output": str(options.output),
        "size": picture.size,
        "device": str(device),
        "render_seconds": seconds,
    }
    conclude(options, summary, f"{options.output}: {picture.size[0]}x{picture.size[1]} on {device}")
    return DONE
