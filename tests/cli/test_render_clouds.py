"""Point clouds through the command line."""

import subprocess
import sys

import numpy as np
import pytest

from renderkit.io.clouds import Cloud, write_cloud
from renderkit.io.images.reader import read_image
from renderkit.io.splats import Splats, write_splats
from tests.cloud_scenes import sphere_points, write_xyz
from tests.splat_scenes import assert_fills, covered_box, splat_arrays


@pytest.fixture
def scan(cwd):
    write_cloud(cwd / "scan.ply", Cloud(sphere_points(500)))
    return "scan.ply"


def test_a_cloud_needs_no_options(cli, scan, cwd, device):
    assert cli("render", scan, "--device", device).code == 0
    pixels = read_image(cwd / "out.png").pixels
    assert_fills(pixels.max(2), 0.8)
    assert (
        pixels[60:110, 230:280].mean((0, 1)).argmax() == 0
        and pixels[400:450, 230:280].mean((0, 1)).argmax() == 2
    )


def test_a_cloud_can_be_rendered_as_spheres_in_an_orbit(cli, scan, cwd, device):
    options = ["--set", "objects.model.type=spheres", "--orbit", 1, "--fps", 3, "--size", "40x30"]
    assert cli("render", scan, "-o", "%d.png", "--device", device, *options).code == 0
    frames = [read_image(cwd / f"{index}.png").pixels for index in range(3)]
    for frame in frames:
        assert_fills(frame.max(2))
        assert frame.mean() == pytest.approx(frames[0].mean(), rel=0.1)


def test_a_file_of_the_other_kind_says_what_to_write(cli, scan, cwd, scene_file):
    write_splats(
        cwd / "splats.ply", Splats(**{key: np.float32(v) for key, v in splat_arrays(degree=1).items()})
    )
    for kind, file, right in [
        ("gaussians3d", scan, "points"),
        ("gaussians3d", write_xyz("a.xyz", sphere_points(9)), "points"),
        ("points", "splats.ply", "gaussians3d"),
    ]:
        outcome = cli("render", scene_file(f"objects:\n  a:\n    type: {kind}\n    file: {file}"))
        assert outcome.code == 2
        assert "scene.yaml:4:5: objects.a.file" in outcome.err and f"write `type: {right}`" in outcome.err


def test_a_txt_is_a_cloud_or_a_scene(cli, scene_file):
    write_xyz("scan.txt", sphere_points(50))
    scene_file("image: {size: [9, 7]}\nobjects: {a: {type: points, file: scan.txt}}", "scene.txt")
    assert cli("render", "scan.txt", "--json").json["size"] == [512, 512]
    assert cli("render", "scene.txt", "--json").json["size"] == [9, 7]
    assert [cli("info", name, "--json").json["kind"] for name in ("scan.txt", "scene.txt")] == [
        "cloud",
        "scene",
    ]
    assert "has the type points" in cli("convert", "scene.txt", "a.ply").err


def test_info_gives_a_scenes_bounds_in_map_coordinates(cli, scene_file):
    corners = [[665171.375, 5648340.499, 233.514], [665187.871, 5648381.899, 245.903]]
    outcome = cli("info", scene_file(f"objects: {{a: {{type: points, positions: {corners}}}}}"), "--json")
    assert np.array(outcome.json["bounds"]) == pytest.approx(np.array(corners), abs=1e-5, rel=0)


def test_a_wrong_key_is_found_without_torch(scan):
    code = (
        "import sys; from renderkit.cli import main;"
        f"print(main(['render', '{scan}', '--set', 'objects.model.radius=big']), 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2 False\n"


def test_every_real_cloud_fills_its_image(cli, shared, cwd, device):
    for module in ("laspy", "lzf"):
        pytest.importorskip(module)
    files = sorted((shared / "data/clouds").iterdir())
    assert files
    for file in files:
        assert cli("render", file, "--device", device, "--size", "128x128").code == 0, file.name
        brightness = read_image(cwd / "out.png").pixels.max(2)
        left, top, right, bottom = covered_box(brightness)
        assert max(right - left, bottom - top) > 0.7, file.name
        assert (brightness > 0.1).mean() > 0.01, file.name
