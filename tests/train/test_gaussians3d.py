import pytest

import renderkit
from renderkit.compare import mse_to_psnr


def fit(target, device, **options):
    return renderkit.fit(target, type="gaussians3d", device=device, **{"count": 600, "steps": 120, **options})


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
            mse_to_psnr(
                (slanted.render(size=drawn.alpha.shape[::-1]).color - drawn.color).square().mean().item()
            )
            > 28
        )


@pytest.mark.parametrize(
    "start", ["colors: red", "colors: black, harmonics: [[[0, 0, 0], [0, 0, 0], [0, 0, 0]]]"]
)
def test_a_gaussian_of_the_wrong_colour_changes_it_and_does_not_fade_away(cli, scene_file, start):
    text = "image: {size: 32x32}\ncamera: {position: [0, 0, 3], look_at: [0, 0, 0]}\n"
    text += "objects: {b: {type: gaussians3d, scales: 0.2, %s}}"
    assert cli("render", scene_file(text % "means: [0, 0, 0], colors: lime")).code == 0
    scene = scene_file(text % f"means: [0.2, 0.1, 0], {start}")
    psnr = cli("fit", scene, "--set", "fit.target=out.png", "--steps", 400, "--json").json["psnr"]
    assert psnr is None or psnr > 50  # null is an exact fit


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
