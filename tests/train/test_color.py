"""Colour profiles and light without alpha, through scenes, fits and commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit
from renderkit.compare import mse_to_psnr
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.ops import Frame
from renderkit.primitives import TYPES
from renderkit.scene.color import convert_to_srgb
from renderkit.scene.module import render_image
from renderkit.scene.srgb_transform import SrgbTransform
from tests import icc_profiles as icc
from tests.icc_profiles import lcms_srgb, read_as_srgb
from tests.sample_images import photo

pytestmark = pytest.mark.filterwarnings("ignore:.*gamut of sRGB")

# Muted, so that it lies within sRGB even as ProPhoto.
LEVELS = ImageBuffer(0.5 + 0.5 * (photo(32, 24) - np.float32([0.4, 0.5, 0.55]))).to_uint8()
QUICK = ("--steps", 40, "-q")


def psnr(a, b):
    return mse_to_psnr(np.square(a - b).mean())


def tagged(name, profile, levels=LEVELS):
    Image.fromarray(levels).save(name, icc_profile=profile)
    return name


def untagged_copy(name, of):
    Image.fromarray(np.rint(read_as_srgb(of) * 255).astype(np.uint8)).save(name)
    return name


def test_diff_compares_colours_and_not_numbers(cli):
    tagged("wide.png", icc.PROPHOTO_RGB), tagged("p3.png", icc.DISPLAY_P3), tagged("plain.png", None)
    assert cli("diff", "wide.png", untagged_copy("copy.png", "wide.png"), "--json").json["max_error"] <= 1
    for other in ("p3.png", "plain.png"):
        found = cli("diff", "wide.png", other, "--json")
        assert found.code == 1
        assert found.json["psnr"] == pytest.approx(
            psnr(read_as_srgb("wide.png"), read_as_srgb(other)), abs=0.1
        )


def test_diff_sees_outside_srgb_if_the_profiles_agree(cli):
    for name, red in (("a.png", 0), ("b.png", 30)):
        tagged(name, icc.PROPHOTO_RGB, np.uint8([[[red, 255, 0]]]))
    assert cli("diff", "a.png", "b.png", "--json").json["max_error"] == 30


def test_a_golden_image_with_another_profile_is_compared_in_srgb(cli, cwd):
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB), *QUICK)
    (cwd / "gold").mkdir()
    test = ("test", "runs/a", "--golden", "gold", "--set", "test.max_changed=1", "--set", "test.max_error=3")
    untagged_copy("gold/a.png", "runs/a/render.png")
    assert cli(*test).code == 0
    tagged("gold/a.png", None, read_image(Path("runs/a/render.png")).to_uint8())
    assert cli(*test).code == 1


@pytest.mark.parametrize(
    "profile", [icc.PROPHOTO_RGB, icc.SCANNER, icc.GRAY], ids=["matrix", "tables", "grey"]
)
def test_the_layer_transform_matches_littlecms_and_has_gradients(device, profile):
    levels = LEVELS[..., 0] if profile is icc.GRAY else LEVELS
    alpha = torch.full(LEVELS.shape[:2], 0.5, device=device)
    color = (torch.tensor(np.atleast_3d(levels), device=device) / 510).requires_grad_()
    converted = SrgbTransform(profile)(Frame(color, alpha, alpha)).color
    wanted = lcms_srgb(levels, profile)[..., : color.shape[2]]
    np.testing.assert_allclose(2 * converted.detach().cpu(), wanted, atol=1.5 / 255)
    assert torch.autograd.grad(converted.sum(), color)[0].sum(2).min() > 0


@pytest.mark.parametrize("other", [icc.ADOBE_RGB, None], ids=["tagged", "untagged"])
def test_each_model_of_a_scene_keeps_its_colours(cli, scene_file, other):
    alpha = np.full((24, 32, 1), 255, np.uint8)
    alpha[:, 16:] = 0
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB), *QUICK)
    cli("fit", tagged("b.png", other, np.dstack([LEVELS, alpha])), "--steps", 200, "-q")
    blocks = [f"  {name}: {{type: gaussians2d, file: runs/{name}/model.safetensors}}" for name in "ab"]
    assert cli("render", scene_file("\n".join(["objects:", *blocks]))).code == 0
    assert read_image(Path("out.png")).profile is None
    left = lcms_srgb(LEVELS, other) if other else LEVELS / 255
    assert psnr(read_as_srgb("out.png")[:, :12], left[:, :12]) > 42
    assert psnr(read_as_srgb("out.png")[:, 20:], read_as_srgb("runs/a/render.png")[:, 20:]) > 42


def test_a_background_is_srgb(cli):
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB, np.zeros((8, 8, 4), np.uint8)), *QUICK)
    cli("render", "runs/a", "--set", "image.background=teal")
    assert read_as_srgb("out.png")[0, 0] * 255 == pytest.approx([0, 128, 128])
    cli("render", "runs/a", "--set", "image.background=white")
    assert read_image(Path("out.png")).profile == icc.PROPHOTO_RGB


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_a_refit_to_an_untagged_target_starts_from_the_right_colours(cli, device, kind):
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB), "--type", kind, "--steps", 60, "-q")
    target = untagged_copy("plain.png", "runs/a/render.png")
    assert psnr(read_image(Path("runs/a/render.png")).pixels, read_as_srgb(target)) < 25
    convert_to_srgb(scene := renderkit.load("runs/a", device=device))
    assert psnr(render_image(scene).pixels, read_as_srgb(target)) > 38
    again = ("--set", f"fit.target={target}", "--steps", 60, "-o", "again", "--device", device)
    assert cli("fit", "runs/a", *again).code == 0
    assert np.abs(read_as_srgb("again/render.png") - read_as_srgb(target)).mean() < 0.01
    assert read_image(Path("again/render.png")).profile is None
    assert cli("render", "again", "--device", device).code == 0
    assert cli("diff", "out.png", "again/render.png").code == 0


def test_a_refit_keeps_a_shared_profile_and_converts_a_target_for_fixed_colours(cli):
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB), *QUICK)
    cli("fit", "runs/a", "--set", "fit.target=a.png", "-o", "same", *QUICK)
    assert read_image(Path("same/render.png")).profile == icc.PROPHOTO_RGB
    cli("fit", untagged_copy("b.png", "a.png"), *QUICK)
    fixed = ("--set", "fit.target=a.png", "--set", "fit.optimize=[objects.picture.means]")
    cli("fit", "runs/b", *fixed, "-o", "moved", *QUICK)
    assert psnr(read_as_srgb("moved/render.png"), read_as_srgb("a.png")) > 35
    cli("fit", "runs/a", "--set", "fit.target=b.png", *fixed[2:], "-o", "back", *QUICK)
    assert psnr(read_as_srgb("back/render.png"), read_as_srgb("a.png")) > 35


@pytest.mark.parametrize("suffix", [".exr", ".ply"])
def test_a_file_that_holds_no_profile_gets_srgb(cli, suffix):
    cli("fit", tagged("a.png", icc.PROPHOTO_RGB), "--type", "gaussians3d", *QUICK)
    if suffix == ".exr":
        cli("render", "runs/a", "-o", "out.exr")
    else:
        assert cli("convert", "runs/a", "card.ply").code == 0
        camera = "camera={model: ortho, position: [0, 0, 2], look_at: [0, 0, 0], height: 2}"
        cli("render", "card.ply", "--size", "32x24", "--set", camera, "-o", "out.exr")
    assert psnr(read_image(Path("out.exr")).pixels, read_as_srgb("runs/a/render.png")) > 38


def test_the_comparison_of_a_grey_photo_is_converted(cli):
    cli("fit", tagged("a.png", icc.GRAY, LEVELS[..., 0]), *QUICK)
    assert read_image(Path("runs/a/render.png")).profile == icc.GRAY
    np.testing.assert_allclose(
        read_as_srgb("runs/a/compare.png")[:, :32], read_as_srgb("a.png"), atol=1.5 / 255
    )


def light(name="light.exr", alpha=0.0, gain=1.0):
    pixels = np.float32([0, 0.25, 0.5, alpha]) * np.ones((16, 16, 1), np.float32)
    pixels[..., 0] = np.linspace(0, 1, 16)
    pixels[..., :3] *= gain
    write_image(Path(name), ImageBuffer.from_premultiplied(pixels, is_float=True))
    return pixels


@pytest.mark.parametrize("alpha", [0, 0.01])
def test_info_and_diff_see_light(cli, alpha):
    light(alpha=alpha), light("dark.exr", alpha, gain=0)
    about = cli("info", "light.exr", "--json").json
    assert about["premultiplied"] and about["mean"] == pytest.approx([0.5, 0.25, 0.5, alpha])
    found = cli("diff", "light.exr", "dark.exr", "--json")
    assert (found.code, found.json["max_error"], found.json["changed"]) == (1, 255, 1)
    assert cli("diff", "light.exr", "light.exr").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_a_fit_keeps_light_in_every_output(cli, device, kind):
    pixels = light()
    assert cli("fit", "light.exr", "--type", kind, "--steps", 150, "--device", device, "-q").code == 0
    for name in ("out.exr", "out.png", "out.tif"):
        cli("render", "runs/light", "-o", name)
    for name in ("out.exr", "out.png", "out.tif", "runs/light/render.exr", "runs/light/render.png"):
        assert psnr(read_image(Path(name)).premultiply()[..., :3], pixels[..., :3]) > 28, name
    assert read_image(Path("out.exr")).alpha.mean() < 0.06
    panels = read_image(Path("runs/light/compare.png")).pixels
    assert panels[:, [15, 31]].mean((0, 1)) == pytest.approx([1, 0.25, 0.5], abs=0.12)


def test_light_survives_a_pixel_that_is_not_finite(cwd):
    pixels = light()
    pixels[3, 3, 0] = np.nan
    write_image(cwd / "light.exr", ImageBuffer.from_premultiplied(pixels, is_float=True))
    with pytest.warns(UserWarning, match="skipped 1 pixel"):
        color = renderkit.fit("light.exr", steps=100).scene.render().color
    assert color.mean((0, 1)).tolist() == pytest.approx([0.5, 0.25, 0.5], abs=0.01)


def test_a_gaussian_that_only_adds_light_shows_in_a_png(cli, scene_file):
    glow = "{type: gaussians2d, means: [4.5, 4.5], colors: [[0.8, 0.4, 0]], alphas: 0}"
    cli("render", scene_file(f"image: {{size: 9x9, background: transparent}}\nobjects: {{glow: {glow}}}"))
    assert read_image(Path("out.png")).pixels[4, 4] == pytest.approx([1, 0.5, 0, 0.8], abs=0.02)


@pytest.mark.parametrize("color", [(200, 30, 77), (200, 30, 77, 100), (0, 0, 0), (3, 6, 7)])
def test_an_exact_fit_of_a_flat_colour_is_exact(cli, color):
    Image.new("RGBA"[: len(color)], (16, 12), color).save("flat.png")
    assert "runs/flat: exact" in cli("fit", "flat.png").out
    summary = cli("fit", "flat.png", "--resume", "--json").json
    assert summary["psnr"] is summary["fit_psnr"] is None


def test_one_image_in_two_formats_is_exact_but_a_level_of_16_bits_is_not(cli):
    tagged("a.png", None), tagged("a.bmp", None)
    assert cli("diff", "a.png", "a.bmp", "--json").json["psnr"] is None
    values = np.full((64, 64), 65_000, np.uint16)
    Image.fromarray(values).save("a.png")
    values[0, 0] += 1
    Image.fromarray(values).save("b.png")
    assert cli("diff", "a.png", "b.png", "--json").json["psnr"] == pytest.approx(132.5, abs=0.1)
