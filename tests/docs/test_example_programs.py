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


def psnrs(name, *arguments):
    """Runs an example, and returns each PSNR that it prints."""
    command = [sys.executable, ROOT / f"examples/{name}.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return [*map(float, re.findall(r"PSNR: (\S+) dB", done.stdout))]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_is_short_listed_and_tested_and_uses_public_names(path):
    code = read_page(path)
    assert len(code.splitlines()) < 60
    assert f"(../examples/{path.name})" in read_page(ROOT / "docs/training.md")
    assert f"test_{path.stem}" in globals()
    assert set(re.findall(r"^from (renderkit\S*)", code, re.MULTILINE)) <= {"renderkit", "renderkit.train"}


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
