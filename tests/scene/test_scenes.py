"""Loading, rendering, resizing and saving 2D scenes."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import renderkit
from renderkit.scene.serialization import save_scene
from tests import sample_images
from tests.agreement import assert_near
from tests.reference.gaussians2d import render_axes

DOTS = """
image: {size: [40, 30], background: [0.2, 0.4, 0.6]}
objects:
  dots:
    type: gaussians2d
    means: [[12, 10], [25.3, 17.8], [30, 5]]
    scales: [[6, 2], 3, [0.7, 9]]
    angles: [30, 0, -100]
    colors: [tomato, "#3080FF", [0.5]]
    alphas: [0.9, 0.5, 0.2]
    cutoff: 8
"""


def color(path, **options):
    return renderkit.load(path, device="cpu", **options).render().color.detach()


def test_a_scene_and_its_gradients_match_the_formula(scene_file, device):
    scene = renderkit.load(scene_file(DOTS), device=device)
    values = {
        name: value.detach().cpu().double().requires_grad_() for name, value in scene.named_parameters()
    }
    assert list(values) == [
        f"objects.dots.{key}" for key in ("means", "scales", "angles", "colors", "alphas")
    ]
    means, scales, angles, colors, alphas = values.values()
    assert_near(colors, [[1, 99 / 255, 71 / 255], [48 / 255, 128 / 255, 1], [0.5] * 3], 1e-6)
    rendered = render_axes(means, scales, angles, torch.cat([colors, alphas[:, None]], 1), 40, 30, 8)
    expected = rendered[..., :3] + (1 - rendered[..., 3:]) * torch.tensor([0.2, 0.4, 0.6])
    frame = scene.render()
    assert_near(frame.color, expected, 2e-5)
    assert_near(frame.alpha, rendered[..., 3], 2e-5)
    assert frame.depth.shape == (30, 40)

    grad_output = torch.tensor(sample_images.noise(40, 30))
    frame.color.backward(grad_output.to(device))
    expected.backward(grad_output)
    for name, value in scene.named_parameters():
        assert_near(value.grad, values[name].grad, 2e-4)


def test_later_objects_cover_earlier_ones(scene_file):
    blob = "{type: gaussians2d, means: [0.5, 0.5], colors: %s}"
    red, blue = blob % "red", blob % "[0, 0, 0.5], alphas: 0.5"
    assert color(scene_file(f"objects: {{a: {red}, b: {blue}}}"))[0, 0].tolist() == pytest.approx(
        [0.5, 0, 0.5]
    )
    assert color(scene_file(f"objects: {{b: {blue}, a: {red}}}"))[0, 0].tolist() == pytest.approx([1, 0, 0])
    opaque = blob % "red, opaque: true"
    assert color(scene_file(f"image: {{background: white}}\nobjects: {{a: {opaque}}}"))[99, 99].tolist() == [
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("objects", ["{}", "{a: {type: gaussians2d, means: [-99, 0]}}"])
def test_nothing_in_view_gives_the_background(scene_file, device, objects):
    scene = renderkit.load(
        scene_file(f"image: {{size: 5x4, background: Red}}\nobjects: {objects}"), device=device
    )
    frame = scene.render()
    assert frame.color.tolist() == [[[1, 0, 0]] * 5] * 4
    assert not frame.alpha.any()


@pytest.mark.parametrize("name", ["train", "type", "1", "no", "1e3", "größe", "items"])
def test_any_word_names_an_object(scene_file, cwd, name):
    scene = renderkit.load(scene_file(DOTS.replace("dots", name)))
    scene.train().eval()
    assert scene.get_parameter(f"objects.{name}.means") is scene.objects[name].means
    save_scene(scene, cwd / "saved")
    assert list(renderkit.load("saved").state_dict()) == list(scene.state_dict())
    assert torch.equal(color("saved"), color("scene.yaml"))


def test_upscaling_samples_the_same_function(scene_file, device):
    scene = renderkit.load(scene_file(DOTS), device=device)
    assert_near(scene.render(scale=3).color[1::3, 1::3], scene.render().color.cpu(), 2e-5)
    assert_near(scene.render(size=(200, 30)).color[:, 2::5], scene.render().color.cpu(), 2e-5)


@pytest.mark.parametrize("size", [(32, 32), (31, 17), (8, 128)])
def test_downscaling_does_not_alias(device, size):
    """Fine stripes must turn an even grey. Sampled without a filter, they would beat against the pixels."""
    stripes = np.tile(np.float32([0, 0, 1, 1]), (128, 32))
    scene = renderkit.fit(stripes, device=device, steps=200).scene
    inner = scene.render(size=size).color[2:-2, 2:-2]
    assert inner.mean().item() == pytest.approx(0.5, abs=0.02)
    assert inner.std() < 0.02


@pytest.mark.parametrize("scale", [0.5, 1 / 4, 1 / 32])
def test_downscaling_keeps_the_edges_as_bright_as_the_rest(device, scale):
    scene = renderkit.fit(np.full((128, 128), 0.5, np.float32), device=device, steps=200).scene
    assert (scene.render(scale=scale).color - 0.5).abs().max() < 0.03


def test_overrides_reach_keys_and_rows(scene_file):
    overrides = {"objects.dots.means.1": np.array([3, 4]), "objects.dots.scales": 2, "image.size": "8x6"}
    scene = renderkit.load(scene_file(DOTS), overrides=overrides)
    assert scene.size == (8, 6)
    assert scene.objects["dots"].means.tolist() == [[12, 10], [3, 4], [30, 5]]
    assert scene.objects["dots"].scales.tolist() == [[2, 2]] * 3


@pytest.mark.parametrize(
    ("text", "count"), [("5k", 5000), ("1.2K", 1200), ("2e3", 2000), ("'1,500'", 1500), ("0.001M", 1000)]
)
def test_counts_as_people_write_them(scene_file, text, count):
    scene = renderkit.load(scene_file(f"objects: {{a: {{type: gaussians2d, random: {{count: {text}}}}}}}"))
    assert scene.objects["a"].means.shape == (count, 2)


def test_a_file_brings_its_settings_and_inline_keys_override_it(scene_file, cwd):
    save_scene(renderkit.load(scene_file(DOTS)), cwd / "models/run")
    text = "image: {background: [0.2, 0.4, 0.6]}\nobjects: {renamed: {type: gaussians2d, file: '%s'}}"
    for file in ("run/model.safetensors", r"run\model.safetensors"):
        assert torch.equal(color(scene_file(text % file, "models/other.yaml")), color("scene.yaml"))
    white = color("models/other.yaml", overrides={"objects.renamed.colors": "white"})
    assert torch.equal(white, color("scene.yaml", overrides={"objects.dots.colors": "white"}))


def test_non_finite_primitives_are_skipped_and_counted(scene_file):
    save_file(
        {"means": np.array([[5, 5], [np.nan, 1], [9, 9]]), "angles": np.array([0, 0, np.inf])},
        "a.safetensors",
    )
    with pytest.warns(UserWarning, match=r"objects.a: skipped 2 primitive"):
        image = color(scene_file("objects: {a: {type: gaussians2d, file: a.safetensors}}"))
    assert torch.equal(image, color(scene_file("objects: {a: {type: gaussians2d, means: [5, 5]}}")))
