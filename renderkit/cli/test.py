"""`renderkit test`."""

import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from renderkit.cli.console import Console, open_console
from renderkit.cli.errors import ExitCode
from renderkit.cli.junit import SceneResult, format_junit
from renderkit.cli.options import (
    DebugOption,
    DeviceOption,
    JsonOption,
    QuietOption,
    SetOption,
    path_argument,
    path_option,
)
from renderkit.cli.printing import print_error
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError, join_truncated

if TYPE_CHECKING:
    from renderkit.scene.source import Overrides

EXAMPLES = [
    "renderkit test scenes/ --golden golden/ --update",
    "renderkit test scenes/ --golden golden/ --junit report.xml",
]

_MAX_LISTED_ORPHANS = 20
_GOLDEN, _REPORTS = "Golden images", "Reports"


def test(
    scenes: Annotated[
        list[Path], path_argument(metavar="SCENE_OR_FOLDER", help="A folder stands for all its scenes.")
    ],
    golden: Annotated[
        Path,
        path_option(
            metavar="DIR",
            rich_help_panel=_GOLDEN,
            help="Holds NAME.png for each NAME.yaml, in the same folders.",
        ),
    ] = Path("assets/golden"),
    update: Annotated[
        bool,
        typer.Option("--update", rich_help_panel=_GOLDEN, help="Write those that are missing or differ."),
    ] = False,
    junit: Annotated[
        Path | None,
        path_option(metavar="FILE", rich_help_panel=_REPORTS, help="Also write a JUnit XML report."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", rich_help_panel=_REPORTS, help="Let the report replace any file.")
    ] = False,
    output: Annotated[
        Path | None,
        path_option(
            "--output",
            "-o",
            metavar="DIR",
            rich_help_panel=_REPORTS,
            help="Gets a failure's images.",
            show_default="renderkit-failures",
        ),
    ] = None,
    assignments: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Compare scenes with their golden images."""
    with open_console(as_json, quiet, debug) as console:
        from renderkit.golden import DEFAULT_FAILURE_FOLDER
        from renderkit.golden_files import find_orphans, find_suite
        from renderkit.io.writing import OutputPolicy, write_text
        from renderkit.scene.source import parse_overrides

        suite = find_suite(scenes, golden)
        policy = OutputPolicy("test report", overwrite, inputs=tuple(suite.scenes.values()))
        if junit:
            policy.check(junit)
        overrides = parse_overrides(assignments or [])
        results, used_images = [], []
        for name, path in suite.scenes.items():
            result, images = _test_scene(
                name, path, overrides, golden, output or Path(DEFAULT_FAILURE_FOLDER), update, device, console
            )
            results.append(result)
            used_images += images
        orphans = [str(path) for path in find_orphans(suite, golden, used_images)]
        if orphans:
            listed = join_truncated(orphans, _MAX_LISTED_ORPHANS)
            warnings.warn(f"no scene uses {len(orphans):,} golden image(s): {listed}", stacklevel=1)
        statuses = [result.status for result in results]
        counts = {status: statuses.count(status) for status in ("passed", "failed", "updated", "invalid")}
        if junit:
            write_text(junit, format_junit(results, counts, policy.mark), policy)
        totals = [f"{n} {status}" for status, n in counts.items() if n or status in ("passed", "failed")]
        summary = {**counts, "scenes": [asdict(result) for result in results], "orphans": orphans}
        console.print_result(summary, ", ".join(totals))
    if counts["invalid"]:
        raise typer.Exit(ExitCode.BAD_INPUT)
    if counts["failed"]:
        raise typer.Exit(ExitCode.IMAGES_DIFFER)


def _test_scene(
    name: Path,
    path: Path,
    overrides: "Overrides",
    golden_dir: Path,
    failure_dir: Path,
    update: bool,
    device: str,
    console: Console,
) -> tuple[SceneResult, list[Path]]:
    """Tests the scene at `path`, and returns its result and the images that it uses.

    `name` is the path of its golden image within `golden_dir`.
    """
    from renderkit.golden import GoldenTest, path_times, render_path_frames
    from renderkit.golden_files import frame_path, frame_paths
    from renderkit.scene.source import read_source

    golden, failure = golden_dir / name, failure_dir / name
    title = name.with_suffix("").as_posix()
    try:
        source = read_source(path, overrides)

        load_torch(device)
        from renderkit.ops.native import choose_device
        from renderkit.scene.build import build_scene
        from renderkit.scene.module import render_image

        start = time.perf_counter()
        scene = build_scene(source, choose_device(device))
        golden_test = GoldenTest(golden, failure, source.spec.test, update, "--update", source.fit_files())
        outcome = golden_test.run(render_image(scene), render_path_frames(scene))
    except InputError as error:
        print_error(error)
        return SceneResult(title, str(path), "invalid", str(error), 0.0), [golden, *frame_paths(golden)]
    if outcome.is_uniform:
        warnings.warn(f"{golden}: is all one colour; is anything in view?", stacklevel=1)
    if outcome.status == "failed":
        print_error(f"{path}: {outcome.message}", "failed")
    else:
        console.info(f"{outcome.status}: {path}")
    result = SceneResult(title, str(path), outcome.status, outcome.message, time.perf_counter() - start)
    frames = [frame_path(golden, seconds) for seconds in path_times(source.spec.keyframe_times)]
    return result, [golden, *frames, *golden_test.inputs]
