import json
import os
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import pytest
import torch

from renderkit.cli import main
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from tests.sample_images import photo

pytest_plugins = ["pytester", "tests.cuda_plugin"]

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough",
    hypothesis.settings.get_profile("quick"),
    derandomize=False,
    max_examples=2000,
    print_blob=True,
)


def pytest_configure(config):
    hypothesis.settings.load_profile(config.getoption("hypothesis_profile") or "quick")


@pytest.fixture
def deterministic_mode():
    """Turns on torch's deterministic algorithms for the test."""
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def filled_memory(deterministic_mode):
    """Has torch fill new memory, as saved buffers have unwritten parts that opcheck compares too."""


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def shared():
    """Real files and other renderers' results, which are not part of the project."""
    folder = Path(os.environ.get("RENDERKIT_TEST_DATA", ROOT.parent / "shared")).absolute()
    if not folder.is_dir():
        pytest.skip("needs the external test data")
    return folder


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    """An empty working directory for the test."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def target(cwd):
    write_image(cwd / "photo.png", ImageBuffer(photo()))
    return cwd / "photo.png"


@pytest.fixture
def scene_file(cwd):
    def write(text, name="scene.yaml"):
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).write_text(text, encoding="utf-8")
        return Path(name)

    return write


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(cwd, capsys):
    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run
