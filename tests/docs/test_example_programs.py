"""The programs in examples/ run, and learn."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import renderkit
from tests.captures import write_capture
from tests.docs.pages import ROOT, read_page

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PUBLIC_MODULE = re.compile(r"renderkit(\.train|\.compat\.gsplat(\.\w+)?)?")
# With None there, an import of gsplat fails even where it is installed.
WITHOUT_GSPLAT = (
    "import runpy, sys; sys.modules['gsplat'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def psnrs(name, *arguments):
    """Runs an example, and returns each PSNR that it prints."""
    command = [sys.executable, "-c", WITHOUT_GSPLAT, ROOT / f"examples/{name}.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return [*map(float, re.findall(r"PSNR: (\S+) dB", done.stdout))]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_is_short_listed_and_tested_and_uses_public_names(path):
    code = read_page(path)
    assert len(code.splitlines()) < (200 if path.stem == "gsplat_trainer" else 60)  # which is a whole trainer
    assert f"(../examples/{path.name})" in read_page(ROOT / "docs/training.md")
    assert f"test_{path.stem}" in globals()
    assert all(map(PUBLIC_MODULE.fullmatch, re.findall(r"^from (renderkit\S*)", code, re.MULTILINE)))


@pytest.mark.slow
def test_torch_loop(target):
    assert psnrs("torch_loop", target, "--count", 300)[0] > 27


@pytest.mark.slow
def test_custom_loss(cwd):
    assert psnrs("custom_loss", write_capture(), "run", "--count", 1500, "--steps", 400)[0] > 22
    assert json.loads(Path("run/log.jsonl").read_text().splitlines()[-1])["needles"] < 0.01


@pytest.mark.slow
def test_custom_strategy(cwd):
    assert psnrs("custom_strategy", write_capture(), "out.ply", "--count", 1500, "--steps", 400)[0] > 22
    assert renderkit.evaluate("out.ply", "capture")["psnr"] > 22
    assert [len(model.means) for _, model in renderkit.load("out.ply").objects.items()] == [1500]


@pytest.mark.slow
def test_predict_gaussians(target):
    first, last = psnrs("predict_gaussians", target, "--steps", 300)
    assert last > first + 2


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--strategy default", "--strategy mcmc --cap-max 800 --visible-adam"])
def test_gsplat_trainer(cwd, device, options):
    arguments = write_capture(), "out.ply", "--steps", 300, "--device", device, *options.split()
    assert psnrs("gsplat_trainer", *arguments)[0] > 22
    (count,) = (len(model.means) for _, model in renderkit.load("out.ply").objects.items())
    assert count == 800 if "mcmc" in options else count > 800
