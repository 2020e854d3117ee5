"""`renderkit eval`, the held-out curve, and TensorBoard."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import renderkit
from renderkit import ops
from renderkit.geometry.sim3 import Similarity
from renderkit.primitives import types_3d
from renderkit.train import Dataset, Trainer, TrainView
from tests import captures
from tests.captures import write_capture
from tests.train.test_init_model import TO_WORLD, true_scene

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

OPTIONS = {"count": 600, "steps": 100}
ON_A_MAP = Similarity.from_trs([636_500, 4_849_500, 450], [0, 0, 30], 2.0, "y").matrix()


def read_log(run="run"):
    return [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*splats_origin")
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"to_world": TO_WORLD}, {}),
        ({"to_world": ON_A_MAP}, {}),
        ({"alpha": True}, {}),
        ({"alpha": True}, {"overrides": {"image.background": "navy"}}),
        ({}, {"holdout": 0}),
        ({}, {"holdout": 3, "max_side": 40}),
        ({}, {"refine": "poses,exposure"}),
        ({}, {"refine": "exposure", "holdout": 0}),
        ({}, {"overrides": {"objects.capture.antialiased": True}}),
    ],
)
def test_a_run_and_each_of_its_files_get_the_runs_own_scores(device, layout, options):
    summary = renderkit.fit(write_capture(**layout), "run", device=device, **OPTIONS, **options).summary
    stored = {
        record["name"]: record["psnr"]
        for record in json.loads(Path("run/cameras.json").read_text())["cameras"]
        if "psnr" in record
    }
    for model in ("run", "run/scene.yaml", "run/model.safetensors", "run/splats.ply"):
        scores = renderkit.evaluate(model, "capture", device=device)
        assert scores["psnr"] == pytest.approx(summary["psnr"], abs=0.05)
        assert scores["ssim"] == pytest.approx(summary["ssim"], abs=1e-3)
        assert {view["name"]: view["psnr"] for view in scores["views"]} == pytest.approx(stored, abs=0.05)


@pytest.mark.parametrize("kind", types_3d())
def test_a_run_of_any_type_is_scored(device, kind):
    summary = renderkit.fit(write_capture(), "run", type=kind, count=60, steps=5, device=device).summary
    assert renderkit.evaluate("run", "capture", device=device)["psnr"] == pytest.approx(
        summary["psnr"], abs=0.01
    )


@pytest.mark.parametrize("suffix", [".ply", ".splat", ".spz"])
def test_another_trainers_splats_are_scored_where_their_file_has_them(device, suffix):
    """Saving turns y up into a splat file's -y up, so this scene has the file's."""
    write_capture()
    true_scene(up="-y").save(f"theirs{suffix}")
    assert renderkit.evaluate(f"theirs{suffix}", "capture", device=device)["psnr"] > 35


def test_the_figures_are_those_of_the_images(cli):
    write_capture()
    true_scene(opacities=0.5).save("faint.yaml")
    scores = cli("eval", "faint.yaml", "capture", "-o", "views", "--json").json
    assert [view["name"] for view in scores["views"]] == ["000.png", "008.png", "016.png"]
    for view in scores["views"]:
        photo, render = np.hsplit(np.asarray(Image.open(view["image"])), 2)
        np.testing.assert_array_equal(photo, Image.open(f"capture/images/{view['name']}"))
        assert view["psnr"] == pytest.approx(peak_signal_noise_ratio(photo, render), abs=1e-3)
    assert scores["psnr"] == pytest.approx(np.mean([view["psnr"] for view in scores["views"]]))
    lines = cli("eval", "faint.yaml", "capture")
    assert f"000.png  {scores['views'][0]['psnr']:.2f} dB" in lines.out
    assert "3 held-out photo(s)" in lines.out


def test_its_images_replace_only_earlier_ones(cli):
    write_capture()
    true_scene().save("true.yaml")
    line, mine = ["eval", "true.yaml", "capture", "-o", "views"], Path("views/008.compare.png")
    assert cli(*line).code == cli(*line).code == 0
    mine.write_text("mine")
    refused = cli(*line)
    assert refused.code == 2 and "--overwrite" in refused.err and mine.read_text() == "mine"
    assert cli(*line, "--overwrite").code == 0 and Image.open(mine).size == (128, 48)


def test_refining_aligns_each_photo_to_the_model(device):
    write_capture(render_photo=lambda _, viewmat: 0.9 * captures.render_view(captures.camera(viewmat)))
    true_scene().save("true.yaml")
    plain, refined = (
        renderkit.evaluate("true.yaml", "capture", refine=refine, device=device)
        for refine in (None, "exposure")
    )
    assert refined["psnr"] > plain["psnr"] + 8 and refined["settings"]["refine"] == ["exposure"]


def test_a_scene_and_its_splats_in_the_captures_frame_get_its_score():
    result = renderkit.fit(write_capture(to_world=TO_WORLD), **OPTIONS)
    result.scene.save("saved.ply", frame="capture")
    for model in (result.scene, "saved.ply"):
        assert renderkit.evaluate(model, "capture")["psnr"] == pytest.approx(result.summary["psnr"], abs=0.05)
    for scene, path, frame in [
        (result.scene, "a.yaml", "capture"),
        (true_scene(), "a.ply", "capture"),
        (result.scene, "a.ply", "world"),
    ]:
        with pytest.raises(ValueError, match="frame"):
            scene.save(path, frame=frame)
    result.scene.scene_to_capture = ON_A_MAP
    with pytest.warns(UserWarning, match="loses detail"):
        result.scene.save("saved.ply", frame="capture")


def test_it_writes_nothing_unless_asked(cli):
    write_capture()
    true_scene().save("true.safetensors")
    before = sorted(Path().rglob("*"))
    assert cli("eval", "true.safetensors", "capture").code == 0 and sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("capture true.yaml", "give the model first"),
        ("missing.ply capture", "missing.ply"),
        ("true.yaml missing", "missing"),
        ("true.yaml capture/images/000.png", "`renderkit diff` compares two images"),
        ("flat.yaml capture", "is 2D"),
        ("true.yaml capture --holdout 1", "--holdout"),
        ("true.yaml capture --set fit.steps=5", "fit.steps is for a fit"),
        ("true.yaml capture -o true.yaml", "true.yaml"),
    ],
)
def test_wrong_input_is_refused(cli, scene_file, line, message):
    write_capture()
    true_scene().save("true.yaml")
    scene_file("objects: {a: {type: gaussians2d, means: [4, 4]}}", "flat.yaml")
    outcome = cli("eval", *line.split())
    assert outcome.code == 2 and message in outcome.err


def test_a_run_whose_cameras_or_summary_are_damaged_says_so(cli):
    renderkit.fit(write_capture(), "run", count=60, steps=2, refine="poses")
    Path("run/cameras.json").write_text("{}")
    assert "--refine finds new ones" in cli("eval", "run", "capture").err
    Path("run/summary.json").write_text("")
    assert "summary.json: is missing or damaged" in cli("eval", "run", "capture").err


def test_the_log_has_a_held_out_curve_that_ends_at_the_score_and_changes_no_step():
    result = renderkit.fit(write_capture(), "run", device="cpu", **OPTIONS)
    curve = {line["step"]: line["held_out_psnr"] for line in read_log() if "held_out_psnr" in line}
    assert list(curve) == list(range(10, 101, 10))
    assert curve[10] < curve[100] == pytest.approx(result.summary["psnr"])
    assert renderkit.fit("capture", device="cpu", **OPTIONS).summary["psnr"] == result.summary["psnr"]
    shutil.move("run/curves.png", "held_out.png")
    renderkit.fit("capture", "run", holdout=0, overwrite=True, device="cpu", **OPTIONS)
    assert not any("held_out_psnr" in line for line in read_log())


def read_events(run="run"):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return events.EventAccumulator(f"{run}/tensorboard", {"images": 0, "scalars": 0}).Reload()


@pytest.mark.slow
@pytest.mark.parametrize("of_capture", [False, True])
def test_tensorboard_gets_the_logs_scalars_and_images(cli, target, of_capture):
    pytest.importorskip("tensorboard")
    outcome = cli(
        "fit", write_capture() if of_capture else target, "-o", "run", "--steps", 50, "--tensorboard"
    )
    assert outcome.code == 0
    events, log = read_events(), read_log()
    assert set(events.Tags()["scalars"]) == log[-1].keys() - {"step"}
    assert {event.step: event.value for event in events.Scalars("psnr")} == pytest.approx(
        {line["step"]: line["psnr"] for line in log}
    )
    images = events.Images("target_and_render")
    assert len(images) == 10 and images[-1].step == 50 and images[-1].width > images[-1].height


@pytest.mark.slow
def test_tensorboard_goes_on_with_a_resumed_run_and_is_replaced_with_its_run(target):
    pytest.importorskip("tensorboard")
    with pytest.raises(KeyboardInterrupt):
        renderkit.fit(
            target,
            "run",
            steps=50,
            tensorboard=True,
            callbacks=[lambda *_: signal.raise_signal(signal.SIGINT)],
        )
    renderkit.fit(target, "run", resume=True, tensorboard=True)
    assert [event.step for event in read_events().Scalars("loss")] == [line["step"] for line in read_log()]
    renderkit.fit(target, "run", steps=20, overwrite=True, tensorboard=True)
    assert [event.step for event in read_events().Scalars("loss")] == [1, 10, 20]


def test_tensorboard_names_its_extra_before_any_work(cli, target, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    outcome = cli("fit", target, "--tensorboard")
    assert outcome.code == 3 and "renderkit[tensorboard]" in outcome.err and not Path("runs").exists()


def test_one_photo_that_matches_exactly_does_not_make_the_mean_exact():
    away, towards = (ops.Camera.look_at([0, 0, 3], [0, 0, z], width=16, height=16) for z in (9, 0))
    views = [TrainView(torch.zeros(16, 16, 3), camera=camera) for camera in (away, towards)]
    scene = renderkit.load({"objects": {"a": {"type": "gaussians3d", "means": [0, 0, 0], "colors": "white"}}})
    scores = Trainer(scene, Dataset(views, views, device="cpu"), steps=1).evaluate()
    assert [view["psnr"] for view in scores["views"]] == [np.inf, scores["psnr"]] and scores["psnr"] < 100
