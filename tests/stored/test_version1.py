"""Scenes, models, and runs stopped part way, of format version 1. Every release opens them; remake none."""

import shutil
from pathlib import Path

import pytest

import renderkit
from renderkit.testing import assert_matches_golden
from tests.stored.surface import surface

STORED = Path(__file__).parent / "version1"


@pytest.mark.parametrize("source", ["run", "run/model.safetensors"])
def test_a_run_renders_the_same_image(cwd, device, source):
    assert_matches_golden(renderkit.load(STORED / source, device=device), STORED / "run/render.png")


@pytest.mark.parametrize("name", ["scene", "plane"])
def test_a_scene_renders_the_same_image(cwd, device, name):
    assert_matches_golden(renderkit.load(STORED / f"{name}.yaml", device=device), STORED / f"{name}.png")


def test_a_scenes_fit_block_runs(cwd, device):
    summary = renderkit.fit(STORED / "scene.yaml", device=device).summary
    assert summary["steps"] == 3 and summary["psnr"] > 40


def test_no_released_argument_option_key_or_default_has_changed():
    """Add a release's new lines to the file, and take none out."""
    assert set((STORED.parent / "surface.txt").read_text().splitlines()) - set(surface()) == set()


@pytest.mark.parametrize("kind", ["mvp", "hashgrid", "scene"])
def test_a_model_file_renders_the_same_image(cwd, device, kind):
    assert_matches_golden(
        renderkit.load(STORED / f"{kind}.safetensors", device=device), STORED / f"{kind}.png"
    )


@pytest.mark.parametrize("deterministic", [None, True])
def test_a_checkpoint_resumes(cwd, device, deterministic):
    shutil.copytree(STORED / "run", "run")
    options = {"resume": True, "psnr": 200, "device": device, "deterministic": deterministic}
    summary = renderkit.fit(STORED / "target.png", "run", **options).summary
    assert (summary["steps"], summary["count"]) == (200, 60)
    assert summary["fit_psnr"] > 40


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [None, True])
def test_a_captures_run_resumes(cwd, device, deterministic):
    shutil.copytree(STORED / "capture_run", "run")
    options = {"resume": True, "device": device, "deterministic": deterministic}
    summary = renderkit.fit(STORED / "capture", "run", **options).summary
    assert (summary["steps"], summary["count"], summary["settings"]["refine"]) == (300, 120, ["exposure"])
    assert summary["psnr"] > 22.7  # it was stopped at 22.4
