"""Shell completion: the candidates, and what Tab does in a real bash and zsh."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import pytest

from renderkit.cli.fit import LOSSES, REFINEMENTS
from renderkit.primitives import TYPES
from renderkit.scene import schema
from tests.cli.test_commands import modules_after
from tests.cli.test_usage import GROUP, SLOW_IMPORTS

TIMEOUT_SECONDS = 120

# What is typed before Tab, and the line afterwards.
TABS = {
    "ren": "render",
    "fit --timelapse-f": "fit --timelapse-file",
    "fit --type sph": "fit --type spheres",
    "fit --device cp": "fit --device cpu",
    "render --outputs color,de": "render --outputs color,depth",
    "convert --spz-axes-in rd": "convert --spz-axes-in rdf",
    "render scen": "render scene.yaml",
    "diff scene.yaml captures/gar": "diff scene.yaml captures/garden.png",
    "fit --resume capt": "fit --resume captures",
    "render scene.yaml -o captures/g": "render scene.yaml -o captures/garden.png",
    "fit --mask two": "fit --mask two words.png",
}


def ask_as_bash(monkeypatch, line):
    """Sets the variables by which bash asks for the completions of `line`."""
    monkeypatch.setenv("_RENDERKIT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"renderkit {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))


@pytest.mark.parametrize(
    ("line", "candidates"),
    [
        ("", list(GROUP.commands)),
        ("fit a.png --type ", list(TYPES)),
        ("view --device c", ["cpu", "cuda"]),
        ("fit --loss l", ["l2", "l1"]),
        ("fit --refine poses,", ["poses,exposure"]),
        ("fit --sh-degree ", ["0", "1", "2", "3"]),
        ("info --de", ["--debug"]),
        ("render -o ", []),  # which leaves file names to the shell
    ],
)
def test_candidates(cli, monkeypatch, line, candidates):
    ask_as_bash(monkeypatch, line)
    outcome = cli()
    assert (outcome.code, outcome.out.split()) == (0, candidates)


def test_the_losses_and_refinements_are_the_schemas():
    assert set(LOSSES) == set(schema.LossSpec.model_fields)
    assert set(REFINEMENTS) == set(get_args(schema._Refinement))


def test_completion_imports_nothing_slow(root, monkeypatch):
    ask_as_bash(monkeypatch, "render a.yaml --size 8x8 --outputs a")
    words = modules_after(root)
    assert words[0] == "alpha" and not SLOW_IMPORTS & set(words)


@contextmanager
def interactive_shell(name, home):
    """Yields a function that types keys and Enter, and returns what is then printed in `<<` and `>>`."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {
        "HOME": str(home),
        "ZDOTDIR": str(home),
        "PATH": path,
        "TERM": "xterm",
        "EDITOR": "",
        "VISUAL": "",
    }
    controller, terminal = pty.openpty()
    process = subprocess.Popen(
        [name, "-i"],
        env={**os.environ, **settings},
        preexec_fn=lambda: os.login_tty(terminal),
        pass_fds=[terminal],
    )
    os.close(terminal)

    def enter(keys):
        os.write(controller, f"{keys}\n".encode())
        screen = b""
        while not (printed := re.search(rb"<<(.*)>>", screen)):
            assert select.select([controller], [], [], TIMEOUT_SECONDS)[0], screen
            screen += os.read(controller, 4096)
        return printed[1].decode()

    try:
        yield enter
    finally:
        process.kill()
        process.wait()
        os.close(controller)


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes_once_installed(cwd, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in ("scene.yaml", "two words.png", "captures/garden.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path(f".{shell}rc").write_text('show() { echo "<<$*>>"; }\n')
    with interactive_shell(shell, cwd) as enter:
        assert enter("renderkit --install-completion; show $?") == "0"
    with interactive_shell(shell, cwd) as enter:
        # Ctrl-A goes to the start of the completed line, which then becomes the arguments of `show`.
        lines = {typed: enter(f"renderkit {typed}\t\x01show ") for typed in TABS}
    assert {typed: line.removeprefix("renderkit ").rstrip("/") for typed, line in lines.items()} == TABS


@pytest.mark.parametrize(
    ("shell", "words", "message"),
    [("bash", ["zsh"], "takes no value"), ("sh", [], "not supported"), ("bash", [], "is not UTF-8")],
)
def test_an_install_that_cannot_work_is_bad_input_and_changes_nothing(
    cli, cwd, monkeypatch, shell, words, message
):
    monkeypatch.setenv("HOME", str(cwd))
    monkeypatch.setattr("shellingham.detect_shell", lambda: (shell, shell))
    Path(".bashrc").write_bytes(b"# caf\xe9\n")
    outcome = cli("--install-completion", *words)
    assert outcome.code == 2 and message in outcome.out + outcome.err
    assert {path.name: path.read_bytes() for path in cwd.iterdir()} == {".bashrc": b"# caf\xe9\n"}
