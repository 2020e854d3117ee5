"""Fitting an image with each type in space."""

import numpy as np
import pytest
import torch

import renderkit
from renderkit.compare import mse_to_psnr
from renderkit.io.images.reader import read_image
from renderkit.primitives import types_3d
from renderkit.train import trainer
from tests.sample_images import photo


@pytest.fixture(params=types_3d())
def kind(request):
    return request.param


def fit(kind, target, device, **options):
    return renderkit.fit(target, type=kind, device=device, **{"count": 600, "steps": 120, **options})


@pytest.mark.slow
def test_a_photo_becomes_a_run_that_renders_it_again(kind, cli, target, device):
    done = cli("fit", target, "--type", kind, "--count", 600, "--steps", 120, "--device", device, "--json")
    assert (done.code, done.json["count"]) == (0, 600)
    assert done.json["psnr"] is None or done.json["psnr"] > 30  # None is exact
    assert cli("render", "runs/photo", "--device", device).code == 0
    assert cli("diff", "out.png", "runs/photo/render.png").code == 0
    assert cli("render", "runs/photo", "--scale", 2, "-o", "large.png").code == 0
    large, small = read_image(target.with_name("large.png")).pixels, read_image(target).pixels
    halved = large.reshape(small.shape[0], 2, small.shape[1], 2, 3).mean((1, 3))
    assert mse_to_psnr(np.square(halved - small).mean()) > 25


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 4])
def test_grey_and_alpha(kind, device, channels):
    pixels = photo()[..., : 1 if channels < 3 else 3]
    if channels > 1:
        alpha = np.linspace(-0.5, 1.5, pixels.shape[1], dtype=np.float32).clip(0, 1)
        pixels = np.dstack([pixels, np.broadcast_to(alpha, pixels.shape[:2])])
    result = fit(kind, pixels, device)
    assert result.summary["fit_psnr"] > 30
    assert result.scene.render().color.shape[2] == (1 if channels < 3 else 3)


@pytest.mark.slow
@pytest.mark.parametrize("brightness", [1e-3, 500])
def test_brightness_does_not_matter(kind, device, brightness):
    scene = fit(kind, photo() * np.float32(brightness), device).scene
    assert (
        mse_to_psnr(
            (scene.render().color.cpu() / brightness - torch.from_numpy(photo())).square().mean().item()
        )
        > 30
    )


@pytest.mark.slow
@pytest.mark.parametrize("brightness", [1e-3, 500])
def test_nor_does_it_drown_alpha(kind, device, brightness):
    pixels = photo(48, 32)
    alpha = np.broadcast_to(np.linspace(-0.5, 1.5, 48, dtype=np.float32).clip(0, 1), (32, 48))
    scene = fit(kind, np.dstack([pixels * np.float32(brightness), alpha]), device).scene
    color, drawn_alpha, _ = (plane.detach().cpu().numpy() for plane in scene.render())
    for error in drawn_alpha - alpha, color / brightness - pixels * alpha[..., None]:
        assert mse_to_psnr(np.square(error).mean()) > 30


@pytest.mark.slow
@pytest.mark.parametrize("level", [0, 1])
def test_a_flat_image(kind, device, level):
    assert fit(kind, np.full((20, 30, 3), level, np.float32), device).summary["psnr"] > 40


@pytest.mark.parametrize(("size", "count", "steps"), [((1, 1), 1, 1), ((1, 9), 2, 70), ((5, 3), 400, 70)])
def test_tiny_fits(kind, device, size, count, steps):
    summary = fit(kind, np.full((*size, 3), 0.5, np.float32), device, count=count, steps=steps).summary
    assert summary["count"] == count and summary["psnr"] > 15


@pytest.mark.slow
def test_a_mask_keeps_the_primitives_to_its_part(kind, device):
    mask = np.zeros(photo().shape[:2], np.float32)
    mask[:, : mask.shape[1] // 2] = 1
    result = fit(kind, photo(), device, mask=mask)
    assert result.summary["fit_psnr"] > 32
    assert (next(result.scene.parameters())[:, 0] < 0.1).float().mean() > 0.98


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(kind, target, monkeypatch):
    whole = fit(kind, target, "cpu").scene
    spent = trainer.Trainer._budget_spent
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "CHUNK_SECONDS", 0)
        patch.setattr(
            trainer.Trainer,
            "_budget_spent",
            lambda self: "interrupted" if self.steps_taken > 30 else spent(self),
        )
        with pytest.raises(KeyboardInterrupt):
            fit(kind, target, "cpu", output="run")
    resumed = fit(kind, target, "cpu", output="run", resume=True).scene
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.parametrize(
    "setting", ["camera.fov=30", "objects.picture.up=z", "objects.picture.transform.scale=2"]
)
def test_what_comes_from_the_target_cannot_be_set(kind, cli, target, setting):
    done = cli("fit", target, "--type", kind, "--set", setting)
    assert (
        done.code == 2
        and ("comes from the target" if "camera" in setting else "chosen by the fit") in done.err
    )


@pytest.mark.slow
def test_a_kodak_photo(kind, shared):
    pixels = read_image(shared / "data/photos/kodim23.png").pixels[100:260, 100:292]
    assert renderkit.fit(pixels, type=kind, steps=100).summary["psnr"] > 40


@pytest.mark.parametrize("kind", ["points", "spheres"])
@pytest.mark.parametrize("setting", ["radius=2px", "shading=lambert", "origin=[1, 2, 3]", "max_count=5"])
def test_nor_can_what_a_cloud_derives(kind, cli, target, setting):
    done = cli("fit", target, "--type", kind, "--set", f"objects.picture.{setting}")
    assert done.code == 2 and "is chosen by the fit" in done.err


@pytest.mark.parametrize(
    ("kind", "key", "value"), [("points", "points_per_pixel", 5), ("spheres", "gamma", 0.1)]
)
def test_a_setting_of_the_users_is_kept(kind, cli, target, key, value):
    assert (
        cli("fit", target, "--type", kind, "--steps", 3, "--set", f"objects.picture.{key}={value}").code == 0
    )
    assert getattr(renderkit.load("runs/photo").objects["picture"].spec, key) == value


def test_parameters_that_change_nothing_are_named(cli, target, scene_file):
    scene = scene_file(
        "objects: {a: {type: points, positions: [0, 0, 0], normals: [0, 0, 1]}}\n"
        "fit: {target: photo.png, steps: 2, optimize: [objects.a.normals]}"
    )
    done = cli("fit", scene)
    assert done.code == 2 and "does not depend on objects.a.normals" in done.err
