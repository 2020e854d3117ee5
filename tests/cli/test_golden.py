"""`renderkit test`, `renderkit diff` and `assert_matches_golden`."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.scene.module import get_camera
from renderkit.testing import assert_matches_golden
from tests import sample_images

DOT = "image: {size: 32x32}\nobjects: {dot: {type: gaussians2d, means: [16, 16]}}"
EXAMPLES = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.mark.slow
def test_the_examples_match_their_golden_images(cli, root, device):
    outcome = cli("test", root / "configs", "--golden", root / "assets/golden", "--device", device, "--json")
    assert (outcome.code, outcome.json["passed"]) == (0, len(EXAMPLES))


@pytest.mark.slow
def test_the_portable_code_renders_them_too(cwd, root):
    command = [sys.executable, "-m", "renderkit", "test", "configs", "--device", "cpu", "-o", cwd]
    subprocess.run(command, cwd=root, env={**os.environ, "RENDERKIT_PORTABLE": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_one_lost_primitive_fails(cwd, root, example):
    scene = renderkit.load(root / f"configs/{example}.yaml")
    scene.render().color.sum().backward()
    for _, model in scene.objects.items():
        # In 3D a primitive may be occluded, so there the one that shows most is lost.
        row = model.colors.grad.sum(1).argmax() if get_camera(scene) else 0
        positions = next(model.parameters()).data
        position = positions[row].clone()
        positions[row] += 1e6
        with pytest.raises(AssertionError, match="pixels differ"):
            assert_matches_golden(scene, root / f"assets/golden/{example}.png")
        positions[row] = position


def shifted_by_half_a_pixel(path):
    """Yields the whole image of a 3D scene shifted, or each object of a 2D scene in turn."""
    scene = renderkit.load(path, device="cpu")
    if scene_camera := get_camera(scene):
        camera = scene_camera.render_settings(scene.size, torch.device("cpu")).camera
        camera.K[0, 2] += 0.5
        yield scene.render(camera=camera)
        return
    for name in scene.objects:
        scene = renderkit.load(path, device="cpu")
        model = scene.objects[name]
        offset = torch.tensor([0.5 * model.spec.size[0] / scene.size[0], 0])
        if model.spec.type == "hashgrid":
            model._decode = offset_decoder(model._decode, offset / max(model.spec.size))
        else:
            model.means.data += offset
        yield scene


def offset_decoder(decode, offset):
    return lambda positions, *rest: decode(positions + offset, *rest)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_half_pixel_shift_fails(cwd, root, example):
    for shifted in shifted_by_half_a_pixel(root / f"configs/{example}.yaml"):
        with pytest.raises(AssertionError, match="pixels differ"):
            assert_matches_golden(shifted, root / f"assets/golden/{example}.png")


def test_a_missing_golden_fails_until_it_is_made(cli, scene_file):
    scene_file(DOT, "scenes/dot.yaml")
    missing = cli("test", "scenes", "--golden", "gold")
    assert missing.code == 1
    assert "gold/dot.png is missing" in missing.err
    assert cli("test", "scenes", "--golden", "gold", "--update").code == 0
    assert cli("test", "scenes", "--golden", "gold").out.endswith("1 passed, 0 failed\n")


def test_a_failure_leaves_images_and_a_report(cli, scene_file):
    name = 'a<b>&"c'
    scene_file(DOT, f"scenes/{name}.yaml")
    cli("test", "scenes", "--update")
    outcome = cli("test", "scenes", "--set", "objects.dot.colors=red", "--junit", "report.xml")
    assert outcome.code == 1
    expected, actual, heatmap = (
        read_image(Path(f"renderkit-failures/{name}.{kind}.png")).pixels
        for kind in ("expected", "actual", "difference")
    )
    assert (expected[16, 16].round().tolist(), actual[16, 16].round().tolist()) == ([1, 1, 1], [1, 0, 0])
    assert heatmap[16, 16].sum() > heatmap[0, 0].sum()
    case = ElementTree.parse("report.xml").find("testcase")
    assert (case.get("name"), case[0].tag) == (name, "failure")
    loose = ["--set", "test={max_error: 255, max_changed: 1}"]
    assert cli("test", "scenes", "--set", "objects.dot.colors=red", *loose).code == 0


def test_a_wrong_scene_does_not_hide_the_others(cli, scene_file):
    scene_file("objects: 3", "scenes/a.yaml")
    scene_file(DOT, "scenes/b.yml")
    outcome = cli("test", "scenes", "--update", "--json")
    assert (outcome.code, outcome.json["invalid"], outcome.json["updated"]) == (2, 1, 1)


def test_rounding_ties_pass_but_a_level_everywhere_does_not(cwd):
    assert_matches_golden(np.full((8, 8), 127.499 / 255), "grey.png", update=True)
    assert_matches_golden(torch.full((8, 8), 127.501 / 255), "grey.png")
    for wrong in (np.full((8, 8), 128 / 255), np.full((8, 9), 127 / 255), np.full((8, 8), np.nan)):
        with pytest.raises(AssertionError, match="differ"):
            assert_matches_golden(wrong, "grey.png")


def test_an_update_warns_of_a_blank_golden_image(cli, scene_file):
    scene_file(DOT, "scenes/dot.yaml")
    scene_file(DOT.replace("[16, 16]", "[900, 900]"), "scenes/away.yaml")
    outcome = cli("test", "scenes", "--golden", "golden", "--update")
    assert (outcome.code, outcome.err.count("warning")) == (0, 1)
    assert "warning: golden/away.png: is all one colour" in outcome.err


def test_a_failure_says_if_the_render_is_blank(cwd):
    assert_matches_golden(np.eye(8), "line.png", update=True)
    with pytest.raises(AssertionError, match=r"the render is all one colour.* give `update=True`$"):
        assert_matches_golden(np.zeros((8, 8, 3)) + np.array([1, 0, 0]), "line.png")
    with pytest.raises(AssertionError, match=r"by 2\); see"):
        assert_matches_golden(1 - np.eye(8), "line.png")


def test_a_frame_with_alpha_matches_its_scenes_golden(cwd, root):
    frame, golden = (
        renderkit.load(root / "configs/confetti.yaml").render(),
        root / "assets/golden/confetti.png",
    )
    assert_matches_golden(frame, golden)
    with pytest.raises(AssertionError, match="differ"):
        assert_matches_golden(frame._replace(alpha=frame.alpha.sqrt()), golden)


def test_diff_ignores_colors_that_cannot_be_seen(cli):
    for name, hidden in (("a.png", 0), ("b.png", 255)):
        Image.new("RGBA", (4, 4), (hidden, 0, 0, 0)).save(name)
    assert cli("diff", "a.png", "b.png", "--json").json == {
        "same": True,
        "psnr": None,
        "max_error": 0,
        "changed": 0,
    }


def test_diff(cli):
    changed = sample_images.photo()
    changed[3, 5, 1] += 20 / 255
    for name, pixels in {"a.png": sample_images.photo(), "b.png": changed, "small.png": changed[:9]}.items():
        write_image(Path(name), ImageBuffer(pixels))
    same, other = (
        cli("diff", "a.png", "a.png", "--json"),
        cli("diff", "a.png", "b.png", "--json", "--heatmap", "h.png"),
    )
    assert (same.code, same.json) == (0, {"same": True, "psnr": None, "max_error": 0, "changed": 0})
    assert (other.code, other.json["max_error"], other.json["changed"]) == (1, 20, 1 / (96 * 64))
    assert other.json["psnr"] == pytest.approx(10 * np.log10(255**2 * changed.size / 400))
    assert np.argwhere(read_image(Path("h.png")).pixels.any(2)).tolist() == [[3, 5]]
    assert cli("diff", "a.png", "small.png").code == 1
