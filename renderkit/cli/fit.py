"""Optimise objects until they match a picture or a capture."""

import argparse
import math
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from renderkit.cli.common import BAD_INPUT, DONE, INTERRUPTED, add_set_option, complain, conclude, say
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.io.captures.layout import home_of, is_capture
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, TYPES
from renderkit.ranks import Ranks

if TYPE_CHECKING:
    import torch

    from renderkit.fitting.run_folder import RunFolder
    from renderkit.io.images import ReadAhead
    from renderkit.scene.source import Overrides

_FIT_OPTIONS = ("type", "count", "steps", "time", "psnr", "loss", "mask", "seed", "deterministic")
_CAPTURE_OPTIONS = ("holdout", "max_side", "sh_degree", "refine")


class _Run(NamedTuple):
    target: Path
    folder: "RunFolder"
    picture: Path | None
    """The one to match. A capture has none."""
    video: Path | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", type=Path, metavar="TARGET", help="a picture; a capture, which is a folder "
        "with COLMAP poses or a transforms.json; or a scene with a `fit` block")  # fmt: skip
    add("-o", "--output", type=Path, metavar="RUN", help="the run folder, or with several targets the folder "
        "that holds theirs; default: runs/NAME")  # fmt: skip
    add("--type", help=f"what to fit with: {', '.join(TYPES)}; default: {DEFAULT_TYPE}, or for a "
        f"capture {DEFAULT_CAPTURE_TYPE}")  # fmt: skip
    add("--count", metavar="N", help="how many items, such as 70k; default: suits the target")
    add("--steps", metavar="N", help="default: suits the target and the device")
    add("--time", type=float, metavar="S", help="fit the schedule into this many seconds")
    add("--psnr", type=float, metavar="DB", help="stop early at this quality")
    add("--loss", help="l2 (a picture's default, and much the fastest), l1, ssim, or a mix such as "
        "l1=0.8,ssim=0.2 (a capture's default)")  # fmt: skip
    add("--mask", metavar="PICTURE", help="fit only where this picture is white")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--deterministic", action="store_true", default=None, help="repeat bit for bit on a GPU too, at some "
        "cost in speed")  # fmt: skip
    add("--timelapse", nargs="?", const=True, type=Path, metavar="FILE", help="make a video of the fit, "
        "a .mp4 or a .gif; default: RUN/timelapse.mp4")  # fmt: skip
    add("--resume", action="store_true", help="go on from the run's checkpoint, with the run's settings")
    add("--overwrite", action="store_true", help="replace a run that is already there, once the new one "
        "has finished")  # fmt: skip
    add_set_option(parser, "objects.picture.min_sigma=0.6")
    add = parser.add_argument_group("options for a capture").add_argument
    add("--holdout", metavar="N", help="score every Nth photo and train on the rest; 0 trains on all; "
        "default: the capture's own split, or 8")  # fmt: skip
    add("--max-side", metavar="PIXELS", help="shrink larger photos; default: 2048 on a GPU, 640 on a CPU")
    add("--sh-degree", type=int, metavar="N", help="of the harmonics, 0 to 3; default: 3")
    add("--refine", metavar="LIST", help="also correct each photo: poses, exposure or poses,exposure")


def run(options: argparse.Namespace) -> int:
    from renderkit.fitting.job import fit_overrides
    from renderkit.io.images import ReadAhead
    from renderkit.scene.source import parse_overrides

    given = {name: getattr(options, name) for name in (*_FIT_OPTIONS, *_CAPTURE_OPTIONS)}
    overrides = {**parse_overrides(options.set), **fit_overrides("--{}", **given)}
    paths = _run_paths(options.targets, options.output)
    if isinstance(options.timelapse, Path) and len(paths) > 1:
        raise InputError("--timelapse: takes a FILE only with one target; without it, each run gets a video")
    runs = [_checked_run(options, overrides, target, path) for target, path in paths.items()]

    # One capture is trained by all the ranks. Any other targets are shared out among them.
    ranks = Ranks.launched()
    team = ranks if len(runs) == 1 and runs[0].folder.of_capture else Ranks()
    options.quiet |= not team.leads
    own_runs = runs if team.size > 1 else ranks.share(runs)
    # Each picture is decoded while the one before it is fitted, and the first while torch is imported.
    # One that lies in a run's folder may yet be rewritten.
    folders = {path.resolve() for path in paths.values()}
    pictures = ReadAhead(
        one.picture for one in own_runs if one.picture and one.picture.resolve().parent not in folders
    )
    load_torch(options)
    with pictures, ranks.joined(options.device) as device:
        summaries = []
        for one in own_runs:
            try:
                summaries.append(_fit(options, overrides, one, device, team, pictures))
            except InputError as error:
                if len(runs) == 1:
                    raise
                complain(error)  # one bad file does not cost the others their fits
                summaries.append({"output": str(one.folder.path), "error": str(error)})
            if summaries[-1].get("stopped") == "interrupted":
                break
        shares = ranks.gather(summaries if team.leads else [])
    by_run = {summary["output"]: summary for share in shares for summary in share}
    summaries = [by_run[name] for name in map(str, paths.values()) if name in by_run]
    if ranks.leads:
        conclude(options, summaries[0] if len(options.targets) == 1 else {"runs": summaries})
    if any(summary.get("stopped") == "interrupted" for summary in summaries):
        return INTERRUPTED
    return BAD_INPUT if any("error" in summary for summary in summaries) else DONE


def _checked_run(options: argparse.Namespace, overrides: "Overrides", target: Path, path: Path) -> _Run:
    """Refuses what can be refused without torch."""
    from renderkit.fitting.preflight import check_fit

    paths = check_fit(
        target,
        overrides,
        path,
        timelapse=options.timelapse,
        resume=options.resume,
        overwrite=options.overwrite,
    )
    assert paths.folder
    return _Run(target, paths.folder, paths.picture, paths.video)


def _fit(
    options: argparse.Namespace,
    overrides: "Overrides",
    planned: _Run,
    device: "torch.device",
    team: Ranks,
    pictures: "ReadAhead",
) -> dict[str, Any]:
    from renderkit.cli.progress import show_progress
    from renderkit.fitting.run_folder import CHECKPOINT, SUMMARY
    from renderkit.fitting.runner import run_fit

    target, folder, _, video = planned
    try:
        with show_progress(target.name or str(target), options.quiet) as listener:
            summary = run_fit(
                target,
                overrides,
                device,
                folder,
                resume=options.resume,
                overwrite=options.overwrite,
                video=video,
                listener=listener,
                ranks=team,
                read=pictures.read,
            ).summary
    except (OSError, MemoryError, RuntimeError) as error:
        if folder.is_replacing:
            error.add_note(_unfinished_replacement(folder))
        elif options.overwrite and (folder.path / SUMMARY).is_file():
            error.add_note(f"{folder.path} keeps the earlier run")
        elif (folder.path / CHECKPOINT).is_file():
            error.add_note(
                f"{folder.path} keeps its last checkpoint; --resume goes on, and --overwrite starts anew"
            )
        raise
    say(options, f"{folder.state_folder}: {_describe(summary)}")
    if swing := summary.get("swing"):
        say(options, f"The photos do not go all round: `--orbit 6 --swing {swing}` keeps a video among them.")
    if curve := summary.get("tone_curve"):
        values = f"exposure {curve['exposure']:.3g}, white {curve['white']:.3g}"
        say(options, f"The photos are linear, so the run's colours are tone-mapped sRGB: {values}.")
    wanted = summary["settings"]["psnr"]
    if summary["stopped"] == "interrupted" and team.leads:
        saved = f"{folder.path} is saved, and --resume goes on with it"
        complain(
            f"interrupted; {_unfinished_replacement(folder) if folder.is_replacing else saved}", "renderkit"
        )
    elif wanted and summary["fit_psnr"] < wanted and not options.quiet:
        complain(f"{folder.path} did not reach {wanted:g} dB; raise --count or --steps", "warning")
    return {**summary, "output": str(folder.path)}


def _unfinished_replacement(folder: "RunFolder") -> str:
    return (
        f"{folder.path} keeps the earlier run; --resume finishes the new one and replaces it, and deleting "
        f"{folder.state_folder} drops the new one"
    )


def _run_paths(targets: list[Path], output: Path | None) -> dict[Path, Path]:
    """A run is named after its target: by the stem, with the suffix and then the folder if stems clash."""
    if output and len(targets) == 1:
        return {targets[0]: output}
    homes = {target: home_of(target) if is_capture(target) else target for target in targets}
    whole = {target: Path(os.path.normpath(home.absolute())) for target, home in homes.items()}  # links stay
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
    psnr = summary["psnr" if "held_out" in summary else "fit_psnr"]
    quality = f"{psnr:.2f} dB" if math.isfinite(psnr) else "exact"
    if psnr == summary["psnr"]:
        quality += f", SSIM {summary['ssim']:.4f}"
    else:
        quality += " (fit_psnr)"
    if "held_out" in summary:
        quality += (
            f" on {summary['held_out']:,} held-out photo(s)" if summary["held_out"] else " on training photos"
        )
    return (
        f"{quality}, with {summary['count']:,} items after {summary['steps']:,} steps "
        f"in {summary['fit_seconds']:.3g} s on {summary['device']}"
    )
