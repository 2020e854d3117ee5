"""Recovering a scene's values from its picture."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import renderkit
from renderkit.geometry.camera_math import look_along
from renderkit.geometry.sim3 import Similarity
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.scene.module import get_camera, render_image
from renderkit.train import trainer

PLACES = [[-1, 0, 0], [0.2, 0.5, -0.8], [0.9, -0.3, 0.6], [0, -0.6, 0.3]]
COLORS = [[0.9, 0.3, 0.3], [0.3, 0.8, 0.3], [0.3, 0.4, 0.9], [0.9, 0.8, 0.3]]
QUATS = [[1, 0.2, 0.1, 0.3], [1, -0.3, 0.2, 0], [1, 0, 0.4, 0.4], [1, 0.1, 0, -0.4]]
BALLS = {"positions": PLACES, "radii": [0.4] * 4, "colors": COLORS}
SHAPES = {"quats": QUATS, "scales": [[0.4, 0.2, 0.3]] * 4, "colors": COLORS}
DRAW = np.random.RandomState(0)
OBJECTS = {
    "spheres": {"type": "spheres", **BALLS},
    "flat": {"type": "spheres", "shading": "flat", **BALLS},
    "soft": {"type": "spheres", "gamma": 0.3, "opacities": [0.7] * 4, **BALLS},
    "points": {
        "type": "points",
        "shading": "lambert",
        "normals": [[0, 0.6, 0.8]] * 4,
        "opacities": [0.7] * 4,
        **BALLS,
    },
    "gaussians": {
        "type": "gaussians3d",
        "means": PLACES,
        "opacities": [0.7] * 4,
        "harmonics": DRAW.normal(0, 0.1, (4, 3, 3)).tolist(),
        **SHAPES,
    },
    "mvp": {"type": "mvp", "positions": PLACES, "densities": [0.7] * 4, "resolution": 8, **SHAPES},
    "grids": {
        "type": "mvp",
        "positions": [[0, 0, 0]],
        "scales": 0.8,
        "template": DRAW.uniform(0.2, 0.8, (1, 2, 2, 2, 4)).tolist(),
        "warp": [(np.indices((2, 2, 2))[::-1].transpose(1, 2, 3, 0) * 1.6 - 0.8).tolist()],
    },
}
AIM = {"position": [1, 1, 5], "look_at": [0, 0, 0]}
VIEWMAT = look_along(AIM["position"], -np.array(AIM["position"]), (0, 1, 0))
K = [[90, 0, 36], [0, 90, 24], [0, 0, 1]]


def staged(kind="spheres", camera=None, **objects):
    """Writes the true scene and its picture."""
    scene = {
        "image": {"size": [72, 48], "background": [0.1, 0.2, 0.3]},
        "camera": camera or {**AIM, "fov": 30},
        "objects": objects or {"a": OBJECTS[kind]},
        "fit": {"target": "truth.png"},
    }
    Path("truth.yaml").write_text(json.dumps(scene))
    truth = renderkit.load("truth.yaml", device="cpu")
    write_image(Path("truth.png"), render_image(truth))
    return truth


def fit(names, guess, device="cpu", output=None, steps=150, **options):
    overrides = {**guess, "fit.optimize": names}
    return renderkit.fit("truth.yaml", output, overrides=overrides, steps=steps, device=device, **options)


def viewmat_of(scene):
    return get_camera(scene).render_settings(scene.size, torch.device("cpu")).camera.viewmat.numpy()


def assert_near(got, want, tolerance):
    got, want = (value.detach().cpu() if torch.is_tensor(value) else value for value in (got, want))
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


pytestmark = pytest.mark.usefixtures("cwd", "one_thread")


@pytest.mark.slow
def test_the_marbles_are_found(root, device):
    found = renderkit.fit(root / "configs/find_marbles.yaml", device=device).scene.objects["marbles"]
    truth = renderkit.load(root / "configs/marbles.yaml").objects["marbles"]
    assert_near(found.positions[:, :2], truth.positions[:, :2], 0.01)
    assert_near(found.positions[:, 2], truth.positions[:, 2], 0.03)
    assert_near(found.colors, truth.colors, 0.01)
    assert_near(found.radii, truth.radii, 0)


@pytest.mark.slow
def test_the_camera_is_found(root, device):
    found = renderkit.fit(root / "configs/find_camera.yaml", device=device)
    assert_near(found.summary["fitted"]["camera.position"], [-0.1, 0.7, 5.2], 0.01)
    assert_near(viewmat_of(found.scene), viewmat_of(renderkit.load(root / "configs/shell.yaml")), 0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "key", "tolerance"),
    [
        *[(kind, "positions", 0.05) for kind in ("spheres", "flat", "soft", "points")],
        *[(kind, "radii", 0.01) for kind in ("spheres", "flat", "soft", "points")],
        *[(kind, "colors", 0.01) for kind in ("spheres", "points", "gaussians", "mvp")],
        *[(kind, "opacities", 0.01) for kind in ("soft", "points", "gaussians")],
        ("gaussians", "means", 0.02),
        ("gaussians", "scales", 0.02),
        ("mvp", "positions", 0.05),
        ("mvp", "densities", 0.01),
        # One picture does not settle these, so only the picture is compared.
        *[("points", "normals", None), ("gaussians", "quats", None), ("gaussians", "harmonics", None)],
        *[
            ("mvp", "quats", None),
            ("mvp", "scales", None),
            ("grids", "template", None),
            ("grids", "warp", None),
        ],
    ],
)
def test_each_array_is_recovered_and_the_rest_is_frozen(device, kind, key, tolerance):
    truth, name = staged(kind), f"objects.a.{key}"
    values = np.array(OBJECTS[kind][key])
    shifted = values + np.random.RandomState(1).choice([-1, 1], values.shape) * (
        0.04 if key == "harmonics" else 0.1
    )
    guess = {name: (0.8 * values if key in ("radii", "scales") else shifted).tolist()}
    if kind == "mvp":  # or they would follow from the guess
        guess |= {"objects.a.template": truth.objects["a"].template.tolist(), "objects.a.resolution": None}
        guess |= {f"objects.a.{key}": getattr(truth.objects["a"].spec, key) for key in ("step", "fade_scale")}
    start, found = renderkit.load("truth.yaml", overrides=guess), fit(name, guess, device)
    assert "no_gradient" not in found.summary
    for other, value in found.scene.named_parameters():
        if other != name:
            assert_near(value, start.get_parameter(other), 0)
    if tolerance:
        assert_near(found.scene.get_parameter(name), truth.get_parameter(name), tolerance)
    else:
        assert found.summary["psnr"] > 55


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spheres", "flat", "points", "gaussians", "mvp"])
def test_a_pose_is_recovered(device, kind):
    staged(kind)
    guess = {"camera.position": [2, 0.3, 5.3], "camera.look_at": [0.2, 0.1, 0], "camera.up": [0.1, 1, 0]}
    found = fit("camera.pose", guess, device)
    assert list(found.summary["fitted"]) == list(guess)
    assert_near(viewmat_of(found.scene), VIEWMAT, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("camera", "guess", "tolerance"),
    [
        (AIM, {"position": [1.8, 0.4, 5.5]}, 0.02),
        (AIM, {"look_at": [0.2, -0.1, -0.02]}, 0.01),
        ({**AIM, "fov": 30}, {"fov": 36}, 0.02),
        ({**AIM, "fov": 30}, {"position": [1.5, 0.6, 5.5], "fov": 34}, 0.3),
        ({**AIM, "model": "fisheye", "fov": 40}, {"fov": 34}, 0.02),
        ({**AIM, "model": "ortho", "height": 3}, {"height": 3.5}, 0.005),
        ({**AIM, "K": K}, {"K": [[80, 0, 38], [0, 98, 22], [0, 0, 1]]}, 0.1),
        (
            {"viewmat": VIEWMAT.tolist(), "K": K},
            {"viewmat": look_along([2, 0.5, 5], np.array([-2, -0.4, -5]), (0.1, 1, 0)).tolist()},
            0.01,
        ),
    ],
)
def test_the_cameras_keys_are_recovered_as_they_were_written(device, camera, guess, tolerance):
    staged("gaussians", camera)
    guess = {f"camera.{key}": value for key, value in guess.items()}
    fitted = fit(list(guess), guess, device, "run", steps=200 * len(guess)).summary["fitted"]
    saved = get_camera(renderkit.load("run")).spec
    assert list(fitted) == list(guess)
    for key, value in camera.items():
        assert getattr(saved, key) == fitted.get(f"camera.{key}", value)
        if f"camera.{key}" in fitted:
            assert_near(fitted[f"camera.{key}"], value, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pinhole", "ortho", "fisheye"])
def test_the_whole_camera_is_recovered(device, model):
    key, value = ("height", 3) if model == "ortho" else ("fov", 30)
    staged("spheres", {**AIM, "model": model, key: value})
    found = fit("camera", {"camera.position": [1.6, 0.6, 5.3], f"camera.{key}": 1.15 * value}, device)
    assert found.summary["fitted"][f"camera.{key}"] == pytest.approx(value, rel=0.03)
    assert_near(viewmat_of(found.scene)[:3, :3], VIEWMAT[:3, :3], 0.01)


def test_a_background_is_recovered_from_black(device):
    staged()
    found = fit("image.background", {"image.background": [0]}, device)
    assert_near(found.summary["fitted"]["image.background"], [0.1, 0.2, 0.3], 0.003)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spheres", "points", "gaussians", "mvp"])
@pytest.mark.parametrize(
    "guess",
    [{"rotate": [20, -5, 24], "translate": [0.25, -0.1, 0.3]}, {"scale": 0.75}, {"rotate": [0, 15, 25]}],
)
def test_a_transform_is_recovered_beside_another_object(device, kind, guess):
    transform = {"scale": 0.9, "rotate": [10, 5, 15], "translate": [0.1, 0, 0]}
    other = {**OBJECTS[kind], "transform": {"scale": 0.4, "rotate": [0, 40, 0], "translate": [-1.2, 0.7, -1]}}
    staged(other=other, a={**OBJECTS[kind], "up": "-y", "transform": transform})
    guess = {f"objects.a.transform.{key}": value for key, value in guess.items()}
    found = fit(list(guess), guess, device, steps=120).scene.objects["a"].spec.transform
    for key, tolerance in {"scale": 0.003, "rotate": 0.5, "translate": 0.02}.items():
        assert_near(getattr(found, key), transform[key], tolerance * (f"objects.a.transform.{key}" in guess))


@pytest.mark.parametrize("rotate", [[10, 20, 30], [200, 130, -400], [25, 90, 40], [0, -90, 0]])
def test_a_rotation_is_written_near_the_angles_that_were_given(rotate):
    turn = Similarity.from_trs((0, 0, 0), rotate, 1)
    degrees = turn.euler_degrees(rotate).tolist()
    assert_near(Similarity.from_trs((0, 0, 0), degrees, 1).rotation_matrix(), turn.rotation_matrix(), 1e-9)
    if abs(rotate[1]) != 90:
        assert_near(degrees, rotate, 1e-9)


EVERYTHING = ["camera", "image", "*.transform", "*.colors"]
ASTRAY = {"camera.position": [1.4, 0.7, 5], "image.background": "grey", "objects.a.transform.scale": 0.9}


def test_the_run_and_the_returned_scene_render_the_saved_image(device):
    staged("soft", {"K": K})
    found = fit(EVERYTHING, {**ASTRAY, "image.size": [90, 60]}, device, "run", steps=20)
    for scene in (found.scene, renderkit.load("run", device=device)):
        np.testing.assert_equal(render_image(scene).to_uint8(), read_image(Path("run/render.png")).to_uint8())
        assert all(
            name.startswith("objects.a.") and "transform" not in name for name, _ in scene.named_parameters()
        )


def test_a_resumed_and_filmed_fit_ends_with_the_same_bits(device, monkeypatch):
    staged()
    fit(EVERYTHING, ASTRAY, device, "whole", steps=30)
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "CHUNK_SECONDS", 0)
        patch.setattr(
            trainer.Trainer, "_budget_spent", lambda self: "interrupted" if self.steps_taken > 10 else None
        )
        with pytest.raises(KeyboardInterrupt):
            fit(EVERYTHING, ASTRAY, device, "broken", steps=30, timelapse="fit.gif")
    renderkit.fit("truth.yaml", "broken", resume=True, device=device)
    for name in ("scene.yaml", "render.png"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize("pattern", ["*", "objects.transform", "objects.transform.*", "*.transform"])
def test_only_a_pattern_that_spells_them_out_reaches_past_the_arrays(pattern):
    staged(transform=OBJECTS["points"])
    assert "fitted" not in fit(pattern, {}, steps=2).summary


@pytest.mark.parametrize(
    ("name", "guess", "message"),
    [
        ("camera.near", {}, "these can be fitted: camera.pose, camera.position, camera.look_at, camera.fov$"),
        ("camera.pos", {}, "did you mean 'camera.pose'"),
        (
            "objects.a.gamma",
            {},
            "these can be fitted: objects.a.positions, .* objects.a.transform.translate$",
        ),
        ("image.size", {}, "these can be fitted: image.background$"),
        ("image.background", {"image.background": "transparent"}, "the background is transparent"),
        ("camera", {"camera.keyframes": [{"time": 0}, {"time": 1}]}, "the camera has `keyframes`"),
        (
            "camera",
            {"camera": None, "objects.a": {"type": "gaussians2d", "means": [1, 1]}},
            "the objects are 2D",
        ),
    ],
)
def test_a_name_that_cannot_be_fitted_is_told_what_can(name, guess, message):
    staged()
    with pytest.raises(ValueError, match=message):
        fit(name, guess)


@pytest.mark.parametrize(
    ("kind", "name", "guess", "cause"),
    [
        ("spheres", "opacities", {}, "give a `gamma`"),
        ("points", "normals", {"shading": "flat"}, "shading: lambert"),
        ("points", "radii", {"radii": 0.001}, "under a pixel"),
        ("gaussians", "quats", {"scales": 0.2}, "an isotropic Gaussian"),
        ("mvp", "transform.scale", {"transform.translate": [50, 0, 0]}, "out of view"),
    ],
)
def test_what_gets_no_gradient_is_reported(device, kind, name, guess, cause):
    staged(kind)
    name, guess = f"objects.a.{name}", {f"objects.a.{key}": value for key, value in guess.items()}
    with pytest.warns(UserWarning, match=f"{name} got no gradient.*{cause}"):
        assert fit([name, "image"], guess, device, steps=3).summary["no_gradient"] == [name]


def test_without_optimize_only_the_summary_says_so():
    staged()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert renderkit.fit("truth.yaml", steps=2).summary["no_gradient"] == ["objects.a.opacities"]
