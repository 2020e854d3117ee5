"""Optimise objects until they match a picture."""

import argparse
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

from renderkit.cli.common import BAD_INPUT, DONE, INTERRUPTED, add_set_option, complain, conclude, say
from renderkit.errors import InputError
from renderkit.primitives import DEFAULT_TYPE, TYPES

_FIT_OPTIONS = ("type", "count", "steps", "time", "psnr", "loss", "mask", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", type=Path, metavar="TARGET", help="a picture, or a scene with a `fit` block")
    add("-o", "--output", type=Path, metavar="RUN", help="the run folder, or with several targets the folder "
        "that holds theirs; default: runs/NAME")  # fmt: skip
    add("--type", help=f"what to fit a picture with: {', '.join(TYPES)}; default: {DEFAULT_TYPE}")
    add("--count", metavar="N", help="how many items, such as 70k; default: suits the picture")
    add("--steps", metavar="N", help="default: suits the picture and the device")
    add("--time", type=float, metavar="S", help="fit the schedule into this many seconds")
    add("--psnr", type=float, metavar="DB", help="stop early at this quality")
    add("--loss", help="l2 (default, and much the fastest), l1, ssim, or a mix such as l1=0.8,ssim=0.2")
    add("--mask", metavar="PICTURE", help="fit only where this picture is white")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--timelapse", nargs="?", const=True, type=Path, metavar="FILE", help="make a video of the fit, "
        "a .mp4 or a .gif; default: RUN/timelapse.mp4")  # fmt: skip
    add("--resume", action="store_true", help="go on from the run's checkpoint, with the run's settings")
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add_set_option(parser, "objects.picture.min_sigma=0.6")


def run(options: argparse.Namespace) -> int:
    from renderkit.fitting.job import describe_job, fit_overrides
    from renderkit.fitting.run_folder import RunFolder, timelapse_path
    from renderkit.io.files import require_file
    from renderkit.scene.source import parse_overrides

    overrides = parse_overrides(options.set)
    overrides.update(fit_overrides("--{}", **{name: getattr(options, name) for name in _FIT_OPTIONS}))
    folders = {
        target: RunFolder(path) for target, path in _run_paths(options.targets, options.output).items()
    }
    if isinstance(options.timelapse, Path) and len(folders) > 1:
        raise InputError("--timelapse: takes a FILE only with one target; without it, each run gets a video")
    videos = {target: timelapse_path(options.timelapse, folder) for target, folder in folders.items()}
    for target, folder in folders.items():
        source = describe_job(target, overrides)
        require_file(source.path(source.spec.fit.target or ""))
        folder.check_usable(resume=options.resume, overwrite=options.overwrite)

    from renderkit.cli.progress import show_progress
    from renderkit.fitting.runner import run_fit
    from renderkit.ops.native import choose_device

    device, code = choose_device(options.device), DONE
    summaries: list[dict[str, Any]] = []
    for target, folder in folders.items():
        try:
            with show_progress(target.name, options.quiet) as listener:
                summary = run_fit(
                    target,
                    overrides,
                    device,
                    folder,
                    resume=options.resume,
                    video=videos[target],
                    listener=listener,
                ).summary
        except InputError as error:
            if len(folders) == 1:
                raise
            complain(error)  # one bad file does not cost the others their fits
            summaries.append({"output": str(folder.path), "error": str(error)})
            code = BAD_INPUT
            continue
        summaries.append({**summary, "output": str(folder.path)})
        say(options, f"{folder.path}: {_describe(summary)}")
        if summary["stopped"] == "interrupted":
            complain(f"interrupted; {folder.path} is saved, and --resume goes on with it", "renderkit")
            code = INTERRUPTED
            break
        wanted = summary["settings"]["psnr"]
        if wanted and summary["fit_psnr"] < wanted and not options.quiet:
            complain(f"{folder.path} did not reach {wanted:g} dB; raise --count or --steps", "warning")
    conclude(options, summaries[0] if len(options.targets) == 1 else {"runs": summaries})
    return code


def _run_paths(targets: list[Path], output: Path | None) -> dict[Path, Path]:
    """A run is named after its target: by the stem, with the suffix and then the folder if stems clash."""
    if output and len(targets) == 1:
        return {targets[0]: output}
    whole = {target: Path(os.path.normpath(target.absolute())) for target in targets}  # links stay as named
    names = dict.fromkeys(targets, "")
    for naming in ("{0.stem}", "{0.name}", "{0.parent.name}-{0.name}"):
        uses = Counter(names.values())
        for target, name in names.items():
            if not name or uses[name] > 1:
                names[target] = naming.format(whole[target]).replace(".", "-")
    for name, number in Counter(names.values()).items():
        if number > 1:
            raise InputError(
                f"{number} targets would share the run folder {name!r}; fit them in separate commands"
            )
    return {target: (output or Path("runs")) / name for target, name in names.items()}


def _describe(summary: dict[str, Any]) -> str:
    quality = f"{summary['fit_psnr']:.2f} dB" if math.isfinite(summary["fit_psnr"]) else "exact"
    if summary["fit_psnr"] == summary["psnr"]:
        quality += f", SSIM {summary['ssim']:.4f}"
    else:
        quality += " (fit_psnr)"
    return (
        f"{quality}, with {summary['count']:,} items after {summary['steps']:,} steps "
        f"in {summary['fit_seconds']:.3g} s on {summary['device']}"
    )
