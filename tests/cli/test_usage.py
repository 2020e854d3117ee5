"""Help, usage errors, and the ways in which a command line may be spelled."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import renderkit
from renderkit.cli.app import app
from renderkit.io import video
from renderkit.io.images import formats
from tests.cli.test_commands import DOT, modules_after

GROUP = typer.main.get_command(app)
SLOW_IMPORTS = {"torch", "numpy", "pydantic", "yaml", "PIL", "imageio"}


@pytest.fixture(autouse=True)
def plain_help(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)  # Typer forces colour on GitHub Actions


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", *GROUP.commands])
def test_help_imports_nothing_slow(root, command):
    words = modules_after(root, *command.split(), "--help")
    assert "renderkit.cli" in words
    assert not SLOW_IMPORTS & set(words)


@pytest.mark.parametrize("name", GROUP.commands)
def test_help_has_examples_that_parse_and_shows_a_device_only_where_it_is_used(cli, name):
    outcome, command = cli(name, "-h"), GROUP.commands[name]
    assert (outcome.code, outcome.err) == (0, "")
    assert ("--device" in outcome.out) == (
        name in ("render", "fit", "eval", "view", "test", "doctor", "convert", "mesh")
    )
    assert "<bool>" not in outcome.out
    examples = command.epilog.splitlines()[1:]
    assert examples
    for example in examples:
        assert example in outcome.out
        program, shown_name, *words = shlex.split(example.partition(">")[0])
        assert (program, shown_name) == ("renderkit", name)
        command.make_context(name, words)


def test_no_command_is_bad_input_and_prints_the_help_on_stderr(cli):
    outcome = cli()
    assert (outcome.code, outcome.out) == (2, "")
    assert all(name in outcome.err for name in GROUP.commands)


def test_an_option_before_its_command_is_told_where_to_go(cli):
    outcome = cli("--json", "info", "a.png")
    assert outcome.code == 2 and outcome.err.endswith("--json; an option goes after its command\n")


def test_version(cli):
    outcome = cli("--version")
    assert (outcome.code, outcome.out) == (0, f"renderkit {renderkit.__version__}\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("words", ["--version", "fit --help"])
def test_help_to_a_full_disk_is_one_line_of_error(words):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "renderkit", *words.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1), done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rendr", "Did you mean 'render'?"),
        ("render a --sacle 2", "No such option: --sacle; did you mean '--scale'?"),
        ("convert a b --zoom", "No such option: --zoom"),
        ("render a --device cdua", "did you mean 'cuda'?"),
        ("render a --outputs color,dept", "--outputs: unknown output 'dept'; did you mean 'depth'?"),
        ("fit a --type sphere", "--type: unknown type 'sphere'; did you mean 'spheres'?"),
        ("convert a b --spz-axes-in rbu", "did you mean 'rub'?"),
        ("fit a --seed 1.5", "--seed: expected a whole number, got '1.5'"),
        ("fit a --time soon", "--time: expected a number, got 'soon'"),
        ("view a --port -1", "--port: expected 0 to 65535, got '-1'"),
        ("fit a -o --resume", "--output: expected a path, got '--resume'; a file of that name is ./--resume"),
        ("render", "Missing argument 'SCENE'."),
        ("render a.yaml b.png", "(b.png); to name the output, write -o before it"),
        ("render a --at -1", "--at: expected a number of seconds, 0 or more, got '-1'"),
        ("render a b", "(b); to name the output, write -o before it"),
        ("info a b", "(b)"),
        ("fit a -o -q", "--output: expected a path, got '-q'; a file of that name is ./-q"),
        ("test a --golden -q", "--golden: expected a path, got '-q'; a file of that name is ./-q"),
        ("render a -o=b.png", "write a space before the path, not '='; a file named =b.png is ./=b.png"),
        ("fit a --output=", "--output: expected a path, got nothing"),
        ("render a --device gpu", "did you mean 'cuda'?"),
    ],
)
def test_a_usage_error_shows_the_usage_and_leaves_stdout_empty(cli, line, message):
    outcome = cli(*line.split(), "--json")
    assert (outcome.code, outcome.out) == (2, "")
    usage, *_, error = outcome.err.splitlines()
    assert usage.startswith("Usage: renderkit " + line.split()[0] * (line != "rendr"))
    assert error.startswith("error: ") and error.endswith(message)


@pytest.mark.parametrize("words", [["info"], ["info", "a"], ["render", "a", "--size"]])
def test_the_users_text_is_neither_markup_nor_wrapped(cli, words):
    name = "[/red]" + "a long [bold]name/" * 12 + ":smile:.png"
    outcome = cli(*words, name)
    assert outcome.code == 2 and name in outcome.err


@pytest.mark.parametrize(
    "line",
    [
        "-o a.png --scale 2 scene.yaml",
        "scene.yaml -oa.png --scale=2",
        "scene.yaml --output=b.png -o a.png --scale 9 --scale 2",
        "--set image.size=8x8 --set image.size=64x40 -o a.png -- scene.yaml",
    ],
)
def test_options_go_anywhere_and_the_last_of_several_counts(cli, scene_file, line):
    scene_file(DOT)
    summary = cli("render", "--json", *line.split()).json
    assert (summary["output"], summary["size"]) == ("a.png", [64, 40])


def test_a_command_that_uses_no_device_accepts_one(cli, target):
    assert cli("info", target, "--device", "cuda:7").code == 0


def test_any_argument_may_be_a_name_that_is_not_utf8(cli, target):
    name = os.fsdecode(b"caf\xe9.png")
    target.rename(name)
    assert cli("diff", name, name).code == 0
    assert cli("fit", name, "--mask", name, "-o", name[:4], "--steps", 1).code == 0


def test_the_help_of_render_names_every_format_that_it_writes():
    (output,) = (param for param in GROUP.commands["render"].params if "--output" in param.opts)
    suffixes = [format.suffixes[0] for format in formats.FORMATS if format.write]
    assert all(suffix in output.help for suffix in (*suffixes, *video.VIDEO_SUFFIXES))
