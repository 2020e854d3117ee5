"""Runs of format version 1, of every type and state layout, that renderkit 0.1.0 wrote. Remake none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import renderkit
from renderkit.io.tensors import read_tensors
from renderkit.train.run.checkpoint import read_checkpoint

STORED = Path(__file__).parent / "version1"

# Each was stopped at about 30% of its steps. These are the steps, the count and the `fit_psnr` of that
# release's unbroken fit, which for a capture was the held-out score.
STOPPED = {
    "image_gaussians3d": (100, 30, 38.34),
    "image_spheres": (100, 30, 29.23),
    "image_points": (100, 30, 32.31),
    "image_mvp": (100, 6, 33.94),
    "image_hashgrid": (100, 100, 24.03),
    "image_l1": (100, 30, 41.62),
    "scene": (100, 18, 20.37),
    "capture_spheres": (200, 60, 21.42),
    "capture_points": (200, 60, 17.86),
    "capture_mvp": (200, 3, 19.34),
    "capture_poses": (200, 50, 20.12),
}


def target_of(name):
    return (
        STORED / {"image": "target.png", "scene": "pose.yaml", "capture": "capture"}[name.partition("_")[0]]
    )


def resume(name, **options):
    Path("run").mkdir()
    shutil.copy(STORED / f"stopped/{name}.safetensors", "run/checkpoint.safetensors")
    return renderkit.fit(target_of(name), "run", resume=True, **options).summary


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_from_its_step_and_ends_as_well(cwd, device, name):
    steps, count, psnr = STOPPED[name]
    stored_log, summary = (
        read_checkpoint(STORED / f"stopped/{name}.safetensors").log,
        resume(name, device=device),
    )
    assert (summary["steps"], summary["count"]) == (steps, count)
    # The L1 fit is chaotic: a change of 1e-6 to its values ends anywhere from 39.2 to 42.7 dB.
    margin = 3 if name == "image_l1" else 1
    assert summary["psnr" if "capture" in name else "fit_psnr"] > psnr - margin
    log = [json.loads(line) for line in Path("run/log.jsonl").read_text().splitlines()]
    assert log[: len(stored_log)] == stored_log and log[len(stored_log)]["step"] > stored_log[-1]["step"]
    assert read_tensors(Path("run/checkpoint.safetensors"), "checkpoint")[1]["version"] == 2


@pytest.mark.parametrize(("name", "count", "psnr"), [("image_time", 30, 34.98), ("capture_time", 50, 21.51)])
def test_a_run_with_a_time_limit_goes_on(cwd, device, name, count, psnr):
    """`psnr` is its score when it was stopped."""
    summary = resume(name, device=device)
    assert (summary["stopped"], summary["count"]) == ("time", count) and summary["fit_psnr"] > psnr - 3


def test_a_captures_table_is_split_into_its_arrays():
    path = STORED / "finished/capture_poses"
    table, state = (
        read_tensors(path / "checkpoint.safetensors", "checkpoint")[0]["table"],
        read_checkpoint(path / "checkpoint.safetensors").state,
    )
    for name, values in read_tensors(path / "model.safetensors", "model")[0].items():
        np.testing.assert_array_equal(state[name], values)
    means = state["adam.objects.capture.means"].reshape(2, -1)
    np.testing.assert_array_equal(means, table[1:, : means.shape[1]])
    np.testing.assert_array_equal(state["adam.exposure"].reshape(2, -1), table[1:, -88:-4])
    assert state["poses"].shape == state["exposure"].shape == (14, 2, 3)


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize("name", ["capture_poses", "scene", "image_l1"])
def test_a_finished_run_opens_and_resumes_to_its_own_result(cwd, device, name, has_summary):
    shutil.copytree(STORED / "finished" / name, "run")
    stored, opened = json.loads(Path("run/summary.json").read_text()), renderkit.load("run", device=device)
    if not has_summary:  # as after a kill, which has the results written again
        for file in {*Path("run").iterdir()} - {Path("run/checkpoint.safetensors")}:
            file.unlink()
    result = renderkit.fit(target_of(name), "run", resume=True, device=device)
    assert result.summary["steps"] == stored["steps"]
    assert result.summary["psnr"] == pytest.approx(stored["psnr"], abs=0.05)
    assert all(map(torch.equal, result.scene.parameters(), opened.parameters()))
    torch.testing.assert_close(result.scene.render().color, opened.render().color, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", ["", "splats.ply", "model.safetensors"])
def test_a_finished_captures_run_is_scored_and_extended(device, model):
    run = STORED / "finished/capture_poses"
    stored = json.loads((run / "summary.json").read_text())
    scores = renderkit.evaluate(run / model, STORED / "capture", device=device)
    assert scores["psnr"] == pytest.approx(stored["psnr"], abs=0.01)
    extended = renderkit.fit(STORED / "capture", init=run / model, steps=200, device=device).summary
    assert extended["fit_psnr"] > stored["fit_psnr"]
