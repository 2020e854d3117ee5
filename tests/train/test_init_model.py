"""Fits that go on from values: `--init`, scenes with values on a capture, and `fit.optimize` there."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import renderkit
from renderkit.geometry.sim3 import Similarity
from renderkit.primitives import TYPES, types_3d
from tests import captures
from tests.captures import write_capture
from tests.sample_images import logo, photo
from tests.train.test_runs import fit_until, same_parameters

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

TO_WORLD = Similarity.from_trs([40, -7, 3], [20, 50, -30], 3.0, "y").matrix()
COUNTS = {"mvp": 60, "hashgrid": 600}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A capture that is far from normalised, and a finished run of it."""
    folder = tmp_path_factory.mktemp("finished")
    capture = write_capture(folder / "capture", to_world=TO_WORLD)
    renderkit.fit(capture, folder / "run", count=700, steps=200, sh_degree=1, device="cpu")
    return folder


@pytest.fixture
def summary(finished, cwd):
    """Puts `capture` and `run` in the working folder."""
    shutil.copytree(finished, cwd, dirs_exist_ok=True)
    return json.loads(Path("run/summary.json").read_text())


def arrays_of(scene):
    ((_, model),) = scene.objects.items()
    return {key: array.detach().cpu() for key, array in model.arrays().items()}


@pytest.mark.parametrize("model", ["run", "run/model.safetensors", "run/splats.ply", "theirs.ply"])
def test_it_starts_from_the_models_score_and_improves(cli, summary, device, model):
    shutil.copy("run/splats.ply", "theirs.ply")

    def fit(steps):
        outcome = cli(
            "fit", "capture", "-o", steps, "--init", model, "--steps", steps, "--device", device, "--json"
        )
        assert "warning" not in outcome.err
        return outcome.json

    assert fit(1)["psnr"] == pytest.approx(summary["psnr"], abs=0.1)
    more = fit(200)
    assert more["psnr"] > summary["psnr"] + 0.2 and more["count"] == summary["count"]
    assert renderkit.evaluate("200/splats.ply", "capture")["psnr"] == pytest.approx(more["psnr"], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", types_3d())
def test_every_type_goes_on_from_its_run_of_a_capture(device, kind):
    capture, options = write_capture(), {"steps": 100, "device": device}
    first = renderkit.fit(capture, "run", type=kind, count=COUNTS.get(kind, 500), **options).summary
    assert renderkit.fit(capture, init="run", **options).summary["fit_psnr"] > first["fit_psnr"] + 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_every_type_goes_on_from_its_run_of_an_image(device, kind):
    count = 20 if kind == "mvp" else COUNTS.get(kind, 200)
    first = renderkit.fit(photo(), "run", type=kind, count=count, steps=60, device=device).summary
    more = renderkit.fit(photo(), init="run", steps=200, device=device).summary
    assert more["psnr"] > first["psnr"] + 0.2 and more["count"] == count


@pytest.mark.parametrize("model", ["run", "run/splats.ply"])
def test_a_count_adds_primitives_and_a_degree_changes_the_sh(summary, device, model):
    result = renderkit.fit("capture", init=model, count=1100, sh_degree=2, steps=200, device=device)
    assert arrays_of(result.scene)["harmonics"].shape == (1100, 8, 3)
    assert result.summary["psnr"] > summary["psnr"]


@pytest.mark.parametrize("kind", ["gaussians2d", "points"])
def test_a_count_adds_primitives_to_an_images_run(device, kind):
    first = renderkit.fit(photo(), "run", type=kind, count=100, steps=100, device=device).summary
    more = renderkit.fit(photo(), init="run", count=300, steps=100, device=device).summary
    assert more["count"] == 300 and more["psnr"] > first["psnr"] + 1


def test_a_run_is_extended_in_place_only_on_request(cli, summary):
    line = ["fit", "capture", "-o", "run", "--init", "run", "--steps", 100, "--json"]
    refused = cli(*line)
    assert refused.code == 2 and "--overwrite" in refused.err
    assert cli(*line, "--overwrite").json["psnr"] > summary["psnr"]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_interrupted_extension_resumes_to_the_same_bits(summary, in_place):
    whole = renderkit.fit("capture", init="run", count=900, steps=90, device="cpu")
    options = {"init": "run", "count": 900, "steps": 90}
    if in_place:
        Path("run").rename("broken")
        options |= {"init": "broken", "overwrite": True}

    def interrupt(trainer, progress):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        renderkit.fit("capture", "broken", callbacks=[interrupt], device="cpu", **options)
    assert same_parameters(whole.scene, renderkit.fit("capture", "broken", resume=True, device="cpu").scene)


def test_a_run_that_has_replaced_its_own_start_is_not_resumed_from_the_result(scene_file, target):
    path = scene_file("objects: {a: {type: gaussians3d, random: {count: 50}}}")
    renderkit.fit(path, "run", steps=1, overrides={"fit.target": str(target)})
    options = {"init": "run", "optimize": ["camera", "*.transform"], "steps": 30}
    finished = renderkit.fit(target, "run", overwrite=True, **options)
    again = renderkit.fit(target, "run", resume=True, **options)
    assert again.summary["psnr"] == finished.summary["psnr"]
    torch.testing.assert_close(again.scene.render().color, finished.scene.render().color)
    renderkit.fit(target, "run", overwrite=True, callbacks=[lambda trainer, _: trainer.stop()], **options)
    with pytest.raises(ValueError, match="has replaced the model that its fit began with"):
        renderkit.fit(target, "run", resume=True)


def test_resuming_neither_adds_a_model_nor_extends_a_run(cli, summary):
    assert "was begun without --init" in cli("fit", "capture", "-o", "run", "--init", "run", "--resume").err
    assert (
        "give --init run to extend it" in cli("fit", "capture", "-o", "run", "--steps", 400, "--resume").err
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", ["run", "run/splats.ply"])
def test_a_run_brings_its_split_its_size_and_its_corrections(device, model):
    poses = captures.viewmats()
    for index, angles in enumerate(np.random.RandomState(0).normal(0, 1, (len(poses), 3))):
        poses[index] = Similarity.from_trs([0, 0, 0], angles, 1, "y").matrix() @ poses[index]
    capture = write_capture(
        poses=poses,
        to_world=TO_WORLD,
        render_photo=lambda index, true: (1 - index % 3 / 10) * captures.render_view(captures.camera(true)),
    )
    options = {"holdout": 5, "max_side": 48, "refine": ["poses", "exposure"]}
    first = renderkit.fit(capture, "run", count=600, steps=200, device=device, **options).summary
    more = renderkit.fit(capture, init=model, steps=1, device=device).summary
    assert {key: more["settings"][key] for key in options} == {key: first["settings"][key] for key in options}
    assert more["fit_psnr"] == pytest.approx(first["fit_psnr"], abs=0.05)


def test_photos_that_the_run_was_trained_on_are_not_held_out_in_silence(cli, summary):
    for line in ("eval run capture", "fit capture --init run/splats.ply --steps 1"):
        assert "was trained on 5 of the held-out photo(s)" in cli(*line.split(), "--holdout", 3).err


def test_alpha_that_a_models_background_hides_gets_a_warning():
    renderkit.fit(photo(), "run", steps=1)
    with pytest.warns(UserWarning, match="its alpha is not fitted"):
        renderkit.fit(logo(background=(0, 0, 0, 0)), init="run", steps=1)


def test_a_resumed_fit_refuses_a_model_that_has_changed(summary):
    fit_until(10, lambda: signal.raise_signal(signal.SIGINT), Path("capture"), "cpu", init="run", steps=900)
    renderkit.fit("capture", "run", count=700, steps=5, overwrite=True)
    with pytest.raises(ValueError, match="the model of --init has changed"):
        renderkit.fit("capture", "broken", resume=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("capture --init missing.ply", "missing.ply"),
        ("capture --init run --count 100", "count: is less than the 700 primitives"),
        ("capture --init run --type points", "--type: is points, but run holds gaussians3d"),
        ("capture --init flat.yaml", "a capture brings its own cameras"),
        ("flat.yaml --init run", "--init: is for an image or a capture"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(cli, summary, scene_file, line, message):
    scene_file("objects: {a: {type: gaussians2d, means: [4, 4]}}", "flat.yaml")
    outcome = cli("fit", *line.split(), "-o", "more")
    assert outcome.code == 2 and message in outcome.err and not Path("more").exists()


def test_splats_in_other_coordinates_get_a_warning(cli, summary):
    assert cli("convert", "run", "upright.ply").code == 0
    assert "in its coordinates?" in cli("fit", "capture", "--init", "upright.ply", "--steps", 1).err


def true_scene(**changes):
    """The scene that a capture's photos show, in the capture's coordinates."""
    arrays = dict(
        zip(("means", "quats", "scales", "opacities", "colors"), captures.true_gaussians(), strict=True)
    )
    return renderkit.load({"objects": {"a": {"type": "gaussians3d", **arrays, **changes}}}, device="cpu")


@pytest.mark.parametrize("floor", ["", ", floor: {type: spheres, positions: [0, 0, -9], radii: 0.1}"])
def test_a_scenes_named_arrays_are_fitted_to_a_capture_and_the_rest_keep_their_bits(
    scene_file, device, floor
):
    write_capture()
    (grey := true_scene(colors=[0.5, 0.5, 0.5])).save("grey.safetensors")
    objects = f"{{a: {{type: gaussians3d, file: grey.safetensors}}{floor}}}"
    path = scene_file(f"{{objects: {objects}, fit: {{target: capture, optimize: [objects.a.colors]}}}}")
    result = renderkit.fit(path, "run", steps=200, lr={"colors": 0.05}, device=device)
    assert result.summary["psnr"] > 35
    for name, array in grey.named_parameters():
        assert torch.equal(result.scene.get_parameter(name).cpu(), array) == (name != "objects.a.colors")
    assert renderkit.evaluate("run", "capture")["psnr"] == pytest.approx(result.summary["psnr"], abs=0.05)


@pytest.mark.parametrize("kind", types_3d())
def test_a_fit_from_scratch_freezes_what_is_not_named(device, kind):
    capture, key = write_capture(), "template" if kind == "mvp" else "colors"
    options = {"type": kind, "count": COUNTS.get(kind, 300), "optimize": [f"*.{key}"], "device": device}
    short, long = (arrays_of(renderkit.fit(capture, steps=steps, **options).scene) for steps in (1, 70))
    assert {name for name in short if not torch.equal(short[name], long[name])} == {key}


def test_an_objects_transform_is_fitted_to_a_capture(scene_file, device):
    write_capture()
    true_scene(transform={"translate": [0.15, -0.1, 0.08]}).save("moved.yaml")
    fit = {"fit.target": "capture", "fit.optimize": ["objects.a.transform"]}
    assert renderkit.evaluate("moved.yaml", "capture")["psnr"] < 30
    assert renderkit.fit("moved.yaml", steps=200, overrides=fit, device=device).summary["psnr"] > 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussians3d", "spheres", "points"])
def test_a_scene_of_random_values_learns_a_capture(scene_file, device, kind):
    write_capture(alpha=True)
    path = scene_file(
        f"{{objects: {{a: {{type: {kind}, random: {{count: 400}}}}}}, fit: {{target: capture}}}}"
    )
    before, after = (renderkit.fit(path, steps=steps, device=device).summary["psnr"] for steps in (1, 400))
    assert after > before + 3


@pytest.mark.slow
def test_a_few_large_spheres_are_recovered_from_many_views(root, device):
    true = renderkit.load(root / "configs/marbles.yaml", device="cpu").requires_grad_(False)
    positions = [[6 * np.cos(angle), 2.5, 6 * np.sin(angle)] for angle in np.linspace(0, 6, captures.VIEWS)]
    poses = renderkit.ops.Camera.look_at(positions, [0, 0, 0], width=1, height=1).viewmat.numpy()
    capture = write_capture(
        poses=poses,
        points=False,
        render_photo=lambda index, _: true.render(camera=captures.camera(poses[index])).color.numpy(),
    )
    overrides = {"fit.target": str(capture.absolute())}
    found = renderkit.fit(
        root / "configs/find_marbles.yaml", steps=500, overrides=overrides, device=device
    ).scene
    for key in ("positions", "colors"):
        torch.testing.assert_close(arrays_of(found)[key], arrays_of(true)[key], atol=0.01, rtol=0)


def test_the_result_carries_the_transform_to_the_capture(summary):
    result = renderkit.fit("capture", init="run/splats.ply", steps=1, device="cpu")
    stored = json.loads(Path("run/cameras.json").read_text())
    np.testing.assert_allclose(result.scene_to_capture, stored["scene_to_capture"], atol=1e-9)
    record = stored["cameras"][0]
    viewmat = torch.tensor(np.array(record["viewmat"]) @ result.scene_to_capture)
    camera = renderkit.ops.Camera(viewmat, torch.tensor(record["K"]), *record["size"])
    error = result.scene.render(camera=camera).color.detach().numpy() - captures.render_view(
        captures.camera(captures.viewmats()[0])
    )
    assert -10 * np.log10(np.mean(error**2)) == pytest.approx(record["psnr"], abs=0.2)
    assert renderkit.fit(photo(), steps=1).scene_to_capture is None
