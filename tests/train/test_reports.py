"""The files that other threads write while a fit is scored."""

import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.compare import psnr
from renderkit.io import threads
from renderkit.io.images.buffer import ImageBuffer
from renderkit.train import evaluate
from renderkit.train.run.curves import write_curves


@pytest.mark.parametrize(
    "values",
    [[], [1], [0, 0], [3, 3 + 1e-12], [math.inf] * 2, [1, math.nan, 2, math.inf], [1e-30, 1e30], range(5000)],
)
def test_curves_take_any_log(cwd, values):
    log = [{"step": step, "psnr": value, "loss": value, "count": 9} for step, value in enumerate(values, 1)]
    write_curves(cwd / "curves.png", log)
    red, _, blue = np.moveaxis(np.asarray(Image.open("curves.png"), int), 2, 0)
    psnrs, _, counts = ((chart > 100).any() for chart in np.split(blue - red, 3, 1))
    assert (psnrs, counts) == (any(map(math.isfinite, values)), bool(values))


@pytest.mark.parametrize(("panel_side", "size"), [(2048, (3 * 70, 101)), (40, (3 * 24, 34))])
def test_row_chunks_leave_no_seams(cwd, monkeypatch, panel_side, size):
    a, b = np.random.default_rng(0).random((2, 101, 70, 4), np.float32)
    monkeypatch.setattr(evaluate, "_PANEL_SIDE", panel_side)
    evaluate.write_comparison(cwd / "whole.png", ImageBuffer(a), ImageBuffer(b))
    scores = psnr(a, b), psnr(a, b, a[..., 0])
    monkeypatch.setattr(threads, "_CHUNK_VALUES", 1)
    evaluate.write_comparison(cwd / "bands.png", ImageBuffer(a), ImageBuffer(b))
    assert Image.open("bands.png").size == size
    np.testing.assert_array_equal(Image.open("bands.png"), Image.open("whole.png"))
    assert (psnr(a, b), psnr(a, b, a[..., 0])) == pytest.approx(scores)


@pytest.mark.parametrize("name", ["model.safetensors", "render.png", "compare.png", "curves.png"])
def test_a_failed_write_is_reported_and_leaves_a_checkpoint_but_no_summary(cli, target, monkeypatch, name):
    replace = Path.replace

    def full_disk(self, path):
        if path.name == name:
            raise OSError(28, "No space left on device")
        return replace(self, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full_disk)
        outcome = cli("fit", target, "-o", "run", "--steps", 3)
    assert outcome.code == 3
    assert f"{name}: No space" in outcome.err
    assert not Path("run/summary.json").exists()
    assert renderkit.fit(target, "run", resume=True).summary["steps"] == 3
    assert Path("run", name).exists()
