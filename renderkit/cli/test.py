"""Compare scenes with their golden images."""

import argparse
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from xml.etree import ElementTree

from renderkit.cli.common import (
    BAD_INPUT,
    DIFFERENT,
    DONE,
    add_set_option,
    complain,
    conclude,
    printable,
    say,
)
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError, abridged
from renderkit.io.writing import OutputPolicy, write_text

_LISTED_ORPHANS = 20


@dataclass(frozen=True)
class _Result:
    name: str
    scene: str
    status: str
    message: str
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenes", nargs="+", type=Path, metavar="SCENE_OR_FOLDER", help="a folder stands for all its scenes")
    add("--golden", type=Path, default=Path("assets/golden"), metavar="DIR", help="holds NAME.png for each "
        "NAME.yaml, in the same folders; default: assets/golden")  # fmt: skip
    add("--update", action="store_true", help="write the golden images that are missing or differ")
    add("--junit", type=Path, metavar="FILE", help="also write a JUnit XML report")
    add("--overwrite", action="store_true", help="let the report replace any file")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="gets a failure's pictures; default: renderkit-failures",
    )
    add_set_option(parser, "test.max_error=4")


def run(options: argparse.Namespace) -> int:
    from renderkit.golden_files import find_orphans, find_suite

    suite = find_suite(options.scenes, options.golden)
    report = OutputPolicy("test report", options.overwrite, inputs=tuple(suite.scenes.values()))
    if options.junit:
        report.check(options.junit)
    results, used = [], []
    for name, path in suite.scenes.items():
        result, images = _test(name, path, options)
        results.append(result)
        used += images
    orphans = [str(path) for path in find_orphans(suite, options.golden, used)]
    if orphans:
        listed = abridged(orphans, _LISTED_ORPHANS)
        warnings.warn(f"no scene uses {len(orphans):,} golden image(s): {listed}", stacklevel=1)
    statuses = [result.status for result in results]
    counts = {status: statuses.count(status) for status in ("passed", "failed", "updated", "invalid")}
    if options.junit:
        write_text(options.junit, _junit(results, counts, report.mark), report)
    shown = [
        f"{number} {status}" for status, number in counts.items() if number or status in ("passed", "failed")
    ]
    summary = {**counts, "scenes": [asdict(result) for result in results], "orphans": orphans}
    conclude(options, summary, ", ".join(shown))
    return BAD_INPUT if counts["invalid"] else DIFFERENT if counts["failed"] else DONE


def _test(name: Path, path: Path, options: argparse.Namespace) -> tuple[_Result, list[Path]]:
    """The scene's result, and the images that belong to it."""
    from renderkit.golden import FAILURES, GoldenTest, path_frames, path_times
    from renderkit.golden_files import frame_path, frame_paths
    from renderkit.scene.source import parse_overrides, read_source

    overrides = parse_overrides(options.set)
    golden, failure = options.golden / name, (options.output or Path(FAILURES)) / name
    title = name.with_suffix("").as_posix()
    try:
        source = read_source(path, overrides)

        load_torch(options)
        from renderkit.ops.native import choose_device
        from renderkit.scene.build import build_scene
        from renderkit.scene.module import draw_picture

        began = time.perf_counter()
        scene = build_scene(source, choose_device(options.device))
        test = GoldenTest(golden, failure, source.spec.test, options.update, "--update", source.fit_files())
        verdict = test.run(draw_picture(scene), path_frames(scene))
    except InputError as error:
        complain(error)
        return _Result(title, str(path), "invalid", str(error), 0.0), [golden, *frame_paths(golden)]
    if verdict.blank:
        warnings.warn(f"{golden}: is all one colour; is anything in view?", stacklevel=1)
    if verdict.status == "failed":
        complain(f"{path}: {verdict.message}", "failed")
    else:
        say(options, f"{verdict.status}: {path}")
    result = _Result(title, str(path), verdict.status, verdict.message, time.perf_counter() - began)
    frames = [frame_path(golden, moment) for moment in path_times(source.spec.camera)]
    return result, [golden, *frames, *test.inputs]


def _junit(results: list[_Result], counts: dict[str, int], mark: str | None) -> str:
    totals = {"tests": str(len(results)), "failures": str(counts["failed"]), "errors": str(counts["invalid"])}
    suite = ElementTree.Element("testsuite", totals, name="renderkit")
    for result in results:
        attributes = {
            "classname": "renderkit",
            "name": printable(result.name),
            "time": f"{result.seconds:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if tag := {"failed": "failure", "invalid": "error"}.get(result.status):
            ElementTree.SubElement(case, tag, message=printable(result.message))
    ElementTree.indent(suite)
    body = ElementTree.tostring(suite, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {mark} -->\n{body}\n'
