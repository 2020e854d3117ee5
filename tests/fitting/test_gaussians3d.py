import numpy as np
import pytest
import torch

import renderkit
from renderkit.compare import decibels
from renderkit.fitting import loop
from renderkit.io.images import read_picture
from tests.pictures import photo


def fit(target, device, **options):
    return renderkit.fit(target, type="gaussians3d", device=device, **{"count": 600, "steps": 120, **options})


def test_a_photo_becomes_a_run_that_draws_it_again(cli, target, device):
    done = cli(
        "fit", target, "--type", "gaussians3d", "--count", 600, "--steps", 120, "--device", device, "--json"
    )
    assert (done.code, done.json["count"]) == (0, 600)
    assert done.json["psnr"] > 30
    assert cli("render", "runs/photo", "--device", device).code == 0
    assert cli("diff", "out.png", "runs/photo/render.png").code == 0
    assert cli("render", "runs/photo", "--scale", 2, "-o", "large.png").code == 0
    large, small = read_picture(target.with_name("large.png")).pixels, read_picture(target).pixels
    halved = large.reshape(small.shape[0], 2, small.shape[1], 2, 3).mean((1, 3))
    assert decibels(np.square(halved - small).mean()) > 25


def test_the_result_converts_to_a_splat_file_that_shows_the_same(cli, target):
    drawn = fit(target, "cpu", output="run").scene.render()
    assert cli("convert", "run", "card.ply").code == 0
    camera = {"model": "ortho", "position": [0, 0, 2], "look_at": [0, 0, 0], "height": 2}
    again = renderkit.load("card.ply", device="cpu", overrides={"camera": camera}).render(
        size=drawn.alpha.shape[::-1]
    )
    assert (again.color - drawn.color).abs().mean() < 1e-4
    for position in ([0.1, 0, 2], [0, -0.1, 2]):  # three degrees off
        slanted = renderkit.load(
            "card.ply", device="cpu", overrides={"camera": {**camera, "position": position}}
        )
        assert (
            decibels(
                (slanted.render(size=drawn.alpha.shape[::-1]).color - drawn.color).square().mean().item()
            )
            > 28
        )


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_grey_and_alpha(device, channels):
    pixels = photo()[..., : 1 if channels < 3 else 3]
    if channels > 1:
        alpha = np.linspace(-0.5, 1.5, pixels.shape[1], dtype=np.float32).clip(0, 1)
        pixels = np.dstack([pixels, np.broadcast_to(alpha, pixels.shape[:2])])
    result = fit(pixels, device)
    assert result.summary["fit_psnr"] > 30
    assert result.scene.render().color.shape[2] == (1 if channels < 3 else 3)


@pytest.mark.parametrize("brightness", [1e-3, 500])
def test_brightness_does_not_matter(device, brightness):
    scene = fit(photo() * np.float32(brightness), device).scene
    assert (
        decibels((scene.render().color.cpu() / brightness - torch.from_numpy(photo())).square().mean().item())
        > 30
    )


@pytest.mark.parametrize("level", [0, 1])
def test_a_flat_picture(device, level):
    assert fit(np.full((20, 30, 3), level, np.float32), device).summary["psnr"] > 40


@pytest.mark.parametrize(("size", "count", "steps"), [((1, 1), 1, 1), ((1, 9), 2, 70), ((5, 3), 400, 70)])
def test_tiny_fits(device, size, count, steps):
    summary = fit(np.full((*size, 3), 0.5, np.float32), device, count=count, steps=steps).summary
    assert summary["count"] == count and summary["psnr"] > 15


def test_a_mask_keeps_the_gaussians_to_its_part(device):
    mask = np.zeros(photo().shape[:2], np.float32)
    mask[:, : mask.shape[1] // 2] = 1
    result = fit(photo(), device, mask=mask)
    assert result.summary["fit_psnr"] > 32
    assert (result.scene.objects["picture"].means[:, 0] < 0.1).float().mean() > 0.98


def test_a_resumed_run_ends_with_the_same_bits(target, monkeypatch):
    whole = fit(target, "cpu").scene
    spent = loop.Clock.spent
    with monkeypatch.context() as patch:
        patch.setattr(loop, "BURST_SECONDS", 0)
        patch.setattr(
            loop.Clock, "spent", lambda clock, pace: "interrupted" if clock.step > 30 else spent(clock, pace)
        )
        with pytest.raises(KeyboardInterrupt):
            fit(target, "cpu", output="run")
    resumed = fit(target, "cpu", output="run", resume=True).scene
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


@pytest.mark.parametrize(
    "start", ["colors: red", "colors: black, harmonics: [[[0, 0, 0], [0, 0, 0], [0, 0, 0]]]"]
)
def test_a_gaussian_of_the_wrong_colour_changes_it_and_does_not_fade_away(cli, scene_file, start):
    text = "image: {size: 32x32}\ncamera: {position: [0, 0, 3], look_at: [0, 0, 0]}\n"
    text += "objects: {b: {type: gaussians3d, scales: 0.2, %s}}"
    assert cli("render", scene_file(text % "means: [0, 0, 0], colors: lime")).code == 0
    scene = scene_file(text % f"means: [0.2, 0.1, 0], {start}")
    assert cli("fit", scene, "--set", "fit.target=out.png", "--steps", 400, "--json").json["psnr"] > 50


def test_resuming_names_another_type(cli, target):
    assert cli("fit", target, "--type", "gaussians3d", "--steps", 2).code == 0
    assert (
        "objects.picture.type gaussians3d, not gaussians2d"
        in cli("fit", target, "--type", "gaussians2d", "--resume").err
    )


def test_resuming_notices_another_camera(cli, target, scene_file):
    scene = scene_file(
        "objects: {a: {type: gaussians3d, random: {count: 9}}}\n"
        "camera: {fov: 30}\nfit: {target: photo.png, steps: 2}"
    )
    assert cli("fit", scene).code == 0
    assert cli("fit", scene, "--resume").code == 0
    assert "another target, mask or scene" in cli("fit", scene, "--resume", "--set", "camera.fov=40").err


@pytest.mark.parametrize(
    "setting", ["camera.fov=30", "objects.picture.up=z", "objects.picture.transform.scale=2"]
)
def test_what_comes_from_the_target_cannot_be_set(cli, target, setting):
    done = cli("fit", target, "--type", "gaussians3d", "--set", setting)
    assert done.code == 2 and "comes from the target" in done.err


def test_a_kodak_photo(shared):
    pixels = read_picture(shared / "data/photos/kodim23.png").pixels[100:260, 100:292]
    assert renderkit.fit(pixels, type="gaussians3d", steps=100).summary["psnr"] > 40
