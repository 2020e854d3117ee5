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
from renderkit.errors import InputError
from renderkit.io.files import write_text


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
        "NAME.yaml; default: assets/golden")  # fmt: skip
    add("--update", action="store_true", help="write the golden images that are missing or differ")
    add("--junit", type=Path, metavar="FILE", help="also write a JUnit XML report")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="gets a failure's pictures; default: renderkit-failures",
    )
    add_set_option(parser, "test.max_error=4")


def run(options: argparse.Namespace) -> int:
    results = [_test(name, path, options) for name, path in _find_scenes(options.scenes).items()]
    statuses = [result.status for result in results]
    counts = {status: statuses.count(status) for status in ("passed", "failed", "updated", "invalid")}
    if options.junit:
        write_text(options.junit, _junit(results, counts))
    shown = [
        f"{number} {status}" for status, number in counts.items() if number or status in ("passed", "failed")
    ]
    conclude(options, {**counts, "scenes": [asdict(result) for result in results]}, ", ".join(shown))
    return BAD_INPUT if counts["invalid"] else DIFFERENT if counts["failed"] else DONE


def _find_scenes(paths: list[Path]) -> dict[str, Path]:
    """By the name of their golden image. A folder with a model file and its scene is one scene: a run."""
    from renderkit.scene.source import MODEL_FILE, SCENE_FILE, YAML_SUFFIXES

    scenes: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        inside = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in YAML_SUFFIXES)
        visible = [
            file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)
        ]
        if path.is_dir() and not visible:
            raise InputError(f"{path}: holds no scenes, which are {' or '.join(YAML_SUFFIXES)} files")
        for file in visible or [path]:
            in_run = file.name == SCENE_FILE and file.with_name(MODEL_FILE).exists()
            name = file.resolve().parent.name if in_run else file.stem
            if scenes.setdefault(name, file).resolve() != file.resolve():
                raise InputError(
                    f"{scenes[name]} and {file} would share the golden image {name}.png; rename one"
                )
    return scenes


def _test(name: str, path: Path, options: argparse.Namespace) -> _Result:
    from renderkit.golden import FAILURES, check_golden, is_blank
    from renderkit.scene.source import parse_overrides, read_source

    overrides = parse_overrides(options.set)
    golden, failures = options.golden / f"{name}.png", options.output or Path(FAILURES)
    try:
        source = read_source(path, overrides)
        inputs = [
            source.path(file).resolve() for file in (source.spec.fit.target, source.spec.fit.mask) if file
        ]
        if options.update and golden.resolve() in inputs:
            raise InputError(
                f"{golden}: the golden image would replace an input of {path}; give another --golden"
            )

        load_torch(options)
        from renderkit.ops.native import choose_device
        from renderkit.scene.build import build_scene
        from renderkit.scene.module import draw_picture

        began = time.perf_counter()
        picture = draw_picture(build_scene(source, choose_device(options.device)))
    except InputError as error:
        complain(error)
        return _Result(name, str(path), "invalid", str(error), 0.0)
    verdict = check_golden(
        picture, golden, source.spec.test, update=options.update, failures=failures, switch="--update"
    )
    if verdict.status == "updated" and is_blank(picture):
        warnings.warn(f"{golden}: is all one colour; is anything in view?", stacklevel=1)
    if verdict.status == "failed":
        complain(f"{path}: {verdict.message}", "failed")
    else:
        say(options, f"{verdict.status}: {path}")
    return _Result(name, str(path), verdict.status, verdict.message, time.perf_counter() - began)


def _junit(results: list[_Result], counts: dict[str, int]) -> str:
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
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(suite, encoding="unicode")}\n'
