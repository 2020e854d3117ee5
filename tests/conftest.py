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
def repeatable():
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def filled_memory(repeatable):
    """Saved buffers have unwritten parts, which opcheck compares too. In that mode torch fills them."""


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
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def target(here):
    write_image(here / "photo.png", ImageBuffer(photo()))
    return here / "photo.png"


@pytest.fixture
def scene_file(here):
    def write(text, name="scene.yaml"):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(text, encoding="utf-8")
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
def cli(here, capsys):
    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run
