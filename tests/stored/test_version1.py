"""A run in format version 1, stopped part way. Every release must open it; never remake these files."""

import shutil
from pathlib import Path

import pytest

import renderkit
from renderkit.testing import assert_matches_golden

STORED = Path(__file__).parent / "version1"


@pytest.mark.parametrize("source", ["run", "run/model.safetensors"])
def test_it_draws_the_same_picture(here, device, source):
    assert_matches_golden(renderkit.load(STORED / source, device=device), STORED / "run/render.png")


def test_it_resumes(here, device):
    shutil.copytree(STORED / "run", "run")
    summary = renderkit.fit(STORED / "target.png", "run", resume=True, psnr=200, device=device).summary
    assert (summary["steps"], summary["count"]) == (200, 60)
    assert summary["fit_psnr"] > 40
