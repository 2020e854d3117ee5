"""The work of `renderkit fit`: a run for each target, sharded among the ranks, and what is said of each."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from renderkit.cli.console import Console
from renderkit.cli.errors import ExitCode
from renderkit.cli.poses import format_poses
from renderkit.cli.printing import format_psnr, print_error
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.io.captures.formats import capture_root, is_capture
from renderkit.io.files import distinct_names
from renderkit.io.images.reader import ImagePrefetcher
from renderkit.ranks import Ranks
from renderkit.scene.source import Overrides
from renderkit.train.callbacks import check_tensorboard
from renderkit.train.run.folder import CHECKPOINT, IMAGE, SUMMARY, RunFolder
from renderkit.train.run.preflight import FitPaths, check_fit

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class BatchConfig:
    """The settings that all of a command's runs share."""

    overrides: Overrides
    timelapse: bool | Path
    """The video's path, or True for the run folder's own."""
    resume: bool
    overwrite: bool
    tensorboard: bool


class _PlannedRun(NamedTuple):
    """A target whose outputs may be written."""

    target: Path
    folder: RunFolder
    paths: FitPaths


def fit_batch(
    targets: list[Path], output: Path | None, config: BatchConfig, device_name: str, console: Console
) -> ExitCode:
    """Fits each target, and prints the summaries."""
    paths = _name_runs(targets, output)
    if isinstance(config.timelapse, Path) and len(paths) > 1:
        raise InputError("--timelapse-file: works only with one target; --timelapse gives each run a video")
    if config.tensorboard:
        check_tensorboard()
    runs = [_plan_run(target, path, config) for target, path in paths.items()]

    # One capture is trained by all the ranks. Any other targets are sharded among them.
    ranks = Ranks.from_env()
    group = ranks if len(runs) == 1 and runs[0].folder.of_capture else Ranks()
    if group.world_size > 1 and (posing := runs[0].paths.posing):
        raise InputError(
            f"{posing.source}: has no camera poses; for several GPUs, run `renderkit poses` first"
        )
    console.quiet |= not group.is_main
    own_runs = runs if group.world_size > 1 else ranks.shard(runs)
    # Each image is decoded while the one before it is fitted, and the first while torch is imported.
    # One that lies in a run's folder may yet be rewritten.
    folders = {path.resolve() for path in paths.values()}
    prefetcher = ImagePrefetcher(
        image for run in own_runs if (image := run.paths.image) and image.resolve().parent not in folders
    )
    load_torch(device_name)
    with prefetcher, ranks.process_group(device_name) as device:
        summaries = []
        for run in own_runs:
            try:
                summaries.append(_fit(run, config, device, group, prefetcher, console))
            except InputError as error:
                if len(runs) == 1:
                    raise
                # One bad file does not cost the others their fits.
                print_error(error if str(run.target) in str(error) else f"{run.target}: {error}")
                summaries.append({"output": str(run.folder.path), "error": str(error)})
            if summaries[-1].get("stopped") == "interrupted":
                break
        shards = ranks.all_gather(summaries if group.is_main else [])
    by_run = {summary["output"]: summary for shard in shards for summary in shard}
    summaries = [by_run[name] for name in map(str, paths.values()) if name in by_run]
    if ranks.is_main:
        console.print_result(summaries[0] if len(targets) == 1 else {"runs": summaries})
    if any(summary.get("stopped") == "interrupted" for summary in summaries):
        return ExitCode.INTERRUPTED
    return ExitCode.BAD_INPUT if any("error" in summary for summary in summaries) else ExitCode.OK


def _name_runs(targets: list[Path], output: Path | None) -> dict[Path, Path]:
    """Names each target's run folder by its stem, adding the suffix and then the folder if names clash."""
    if output and len(targets) == 1:
        return {targets[0]: output}
    roots = {target: capture_root(target) if is_capture(target) else target for target in targets}
    by_root = distinct_names(roots.values())
    names = {target: by_root[root] for target, root in roots.items()}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise InputError(
                f"{count} targets would share the run folder {name!r}; fit them in separate commands"
            )
    return {target: (output or Path("runs")) / name for target, name in names.items()}


def _plan_run(target: Path, path: Path, config: BatchConfig) -> _PlannedRun:
    """Refuses what can be refused without torch."""
    paths = check_fit(
        target,
        config.overrides,
        path,
        timelapse=config.timelapse,
        resume=config.resume,
        overwrite=config.overwrite,
    )
    assert paths.folder
    return _PlannedRun(target, paths.folder, paths)


def _fit(
    run: _PlannedRun,
    config: BatchConfig,
    device: "torch.device",
    group: Ranks,
    prefetcher: ImagePrefetcher,
    console: Console,
) -> dict[str, Any]:
    """Fits one target on the ranks of `group`, and returns its summary."""
    from renderkit.cli.progress import FitProgress, show_progress
    from renderkit.train.runner import run_fit
    from renderkit.train.start import Extensions

    target, folder, paths = run
    name, poses = target.name or str(target), None
    if paths.posing:
        with show_progress(name, console.quiet) as report:
            poses = paths.posing.run(folder.path, report)
        console.info(format_poses(poses))
    try:
        with show_progress(name, console.quiet) as report:
            summary = run_fit(
                target,
                config.overrides,
                device,
                folder,
                resume=config.resume,
                overwrite=config.overwrite,
                video=paths.video,
                extensions=Extensions([FitProgress(report)], tensorboard=config.tensorboard),
                ranks=group,
                read=prefetcher.read,
                poses=poses,
            ).summary
    except (OSError, MemoryError, RuntimeError) as error:
        if folder.is_replacing:
            error.add_note(_explain_pending_run(folder))
        elif config.overwrite and (folder.path / SUMMARY).is_file():
            error.add_note(f"{folder.path} keeps the earlier run")
        elif (folder.path / CHECKPOINT).is_file():
            error.add_note(
                f"{folder.path} keeps its last checkpoint; --resume goes on, and --overwrite starts anew"
            )
        raise
    _report_run(summary, folder, group, console)
    return {**summary, "output": str(folder.path)}


def _report_run(summary: dict[str, Any], folder: RunFolder, group: Ranks, console: Console) -> None:
    console.info(f"{folder.state_folder}: {_format_summary(summary)}")
    if swing := summary.get("swing"):
        console.info(f"The photos do not go all round, so `--orbit` defaults to `--swing {swing}`.")
    if curve := summary.get("tone_curve"):
        values = f"exposure {curve['exposure']:.3g}, white {curve['white']:.3g}"
        console.info(f"The photos are linear, so the run's colours are tone-mapped sRGB: {values}.")
    target_psnr = summary["settings"]["psnr"]
    if summary["stopped"] == "interrupted" and group.is_main:
        saved = f"{folder.path} is saved, and --resume goes on with it"
        print_error(
            f"interrupted; {_explain_pending_run(folder) if folder.is_replacing else saved}", "renderkit"
        )
    elif target_psnr and summary["fit_psnr"] < target_psnr:
        console.warning(f"{folder.path} did not reach {target_psnr:g} dB; raise --count or --steps")


def _explain_pending_run(folder: RunFolder) -> str:
    return (
        f"{folder.path} keeps the earlier run; --resume finishes the new one and replaces it, and deleting "
        f"{folder.state_folder} drops the new one"
    )


def _format_summary(summary: dict[str, Any]) -> str:
    psnr = summary["psnr" if "held_out" in summary else "fit_psnr"]
    quality = format_psnr(psnr)
    if psnr == summary["psnr"]:
        quality += f", SSIM {summary['ssim']:.4f}"
    else:
        quality += " (fit_psnr)"
    if "held_out" in summary:
        quality += (
            f" on {summary['held_out']:,} held-out photo(s)" if summary["held_out"] else " on training photos"
        )
    if "bpp" in summary:
        quality += f" in the {summary['bytes']:,} bytes of {IMAGE} ({summary['bpp']:.4f} bpp)"
    if "psnr_corrected" in summary:
        quality += f" ({format_psnr(summary['psnr_corrected'])} with corrected exposure)"
    if priors := summary.get("priors"):
        counts = {f"{priors['depth_kind']} depth": priors["depth"], "normal": priors["normal"]}
        maps = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        quality += f", using {maps} map(s)"
    return (
        f"{quality}, with {summary['count']:,} primitives after {summary['steps']:,} steps "
        f"in {summary['fit_seconds']:.3g} s on {summary['device']}"
    )
