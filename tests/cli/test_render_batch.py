"""`renderkit render` with several scenes, and on scenes that move."""

from pathlib import Path

import numpy as np
import pytest

import renderkit
from renderkit.io.images.reader import read_image
from tests.splat_scenes import centroid

DOT = """
image: {size: 32x16}
objects:
  dot: {type: gaussians2d, means: [8, 8], scales: 1, keyframes: [{time: 0}, {time: 2, means: [24, 8]}]}
"""
BALL = "image: {size: 16x16}\nobjects: {ball: {type: spheres, positions: [0, 0, 0]}}"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def dot_x(path):
    return centroid(read_image(Path(path)).pixels[..., 0])[0]


def test_a_scene_whose_objects_move_is_a_video_or_a_still_at_any_time(cli, scene_file):
    assert cli("render", scene_file(DOT), "-o", "frames/%d.png", "--fps", 2, "--json").json["frames"] == 5
    assert [dot_x(f"frames/{name}") for name in files("frames")] == pytest.approx(
        [8, 12, 16, 20, 24], abs=0.01
    )
    assert cli("render", "scene.yaml", "-o", "a.gif", "--json").json["frames"] == 61
    cli("render", "scene.yaml", "--at", "1.5s")
    assert dot_x("out.png") == pytest.approx(20, abs=0.01)
    cli("render", "scene.yaml", "--at", 1, "--set", "objects.dot.keyframes.1.means=[12,8]")
    assert dot_x("out.png") == pytest.approx(10, abs=0.01)


def test_info_and_test_know_of_the_motion(cli, scene_file):
    summary = cli("info", scene_file(DOT), "--json").json
    assert (summary["duration"], summary["objects"]["dot"]["animated"]) == (2, ["means"])
    cli("test", "scene.yaml", "--golden", "gold", "--update")
    assert files("gold") == ["scene.png", "scene@1s.png", "scene@2s.png"]
    outcome = cli("test", "scene.yaml", "--golden", "gold", "--set", "objects.dot.keyframes.1.means=[23,8]")
    assert outcome.code == 1 and "at 1 s" in outcome.err and "no scene uses" not in outcome.err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["a.png", "b.png"]),
        ("-o out --orbit 1 --fps 1", ["a.mp4", "b.mp4"]),
        ("-o out/{name}.jpg --outputs color,alpha", ["a.alpha.jpg", "a.jpg", "b.alpha.jpg", "b.jpg"]),
        ("--cameras sphere:1", ["a/0000.png", "a/transforms.json", "b/0000.png", "b/transforms.json"]),
    ],
)
def test_each_scene_gets_its_own_files(cli, scene_file, options, expected):
    if "orbit" in options:
        pytest.importorskip("av")
    outcome = cli(
        "render", scene_file(BALL, "a.yaml"), scene_file(BALL, "x/b.yaml"), *options.split(), "--json"
    )
    assert [render["scene"] for render in outcome.json["renders"]] == ["a.yaml", "x/b.yaml"]
    assert (outcome.code, files("out")) == (0, expected)


def test_names_that_clash_are_told_apart(cli, scene_file):
    names = "x/a.yaml", "y/a.yaml", "a.alpha.yaml", "%d.yaml"
    assert cli("render", *(scene_file(BALL, name) for name in names)).code == 0
    assert files("out") == ["-d.png", "a-alpha.png", "x-a-yaml.png", "y-a-yaml.png"]


def test_one_scene_may_go_into_a_folder_too(cli, scene_file):
    assert cli("render", scene_file(BALL), "-o", "new/").code == 0 and files("new") == ["scene.png"]


def test_a_bad_scene_does_not_cost_the_others_their_renders(cli, scene_file):
    scene_file("objects: {a: {type: points, file: gone.ply}}", "late.yaml")
    scene_file("mine", "out/taken.png")
    scene_file(BALL + "\ncamera: {position: [0, 0, 3], look_at: [0, 0, 9]}", "empty.yaml")
    scenes = (
        "gone.yaml",
        "late.yaml",
        scene_file(BALL, "taken.yaml"),
        "empty.yaml",
        scene_file(DOT, "good.yaml"),
    )
    outcome = cli("render", *scenes, "--json")
    assert (outcome.code, files("out")) == (2, ["empty.png", "good.png", "taken.png"])
    assert ["error" in render for render in outcome.json["renders"]] == [True, True, True, False, False]
    assert outcome.err.count("error: ") == 3 and "warning: empty.yaml: nothing is in view" in outcome.err
    assert Path("out/taken.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o one.png", "is one file for several scenes"),
        ("--orbit 1 -o out/{name}.png", "out/transforms.json: 2 scenes would share it"),
        ("p/x/a.yaml q/x/a.yaml", "2 scenes would share the name 'x-a-yaml'"),
    ],
)
def test_outputs_that_collide_are_refused_before_any_work(cli, scene_file, cwd, options, message):
    outcome = cli("render", scene_file(BALL, "a.yaml"), scene_file(BALL, "b.yaml"), *options.split())
    assert outcome.code == 2 and message in outcome.err and files(cwd) == ["a.yaml", "b.yaml"]


def test_no_scene_replaces_anothers_target(cli, scene_file):
    cli("render", scene_file(BALL, "a.yaml"), "-o", "out/a.png")
    outcome = cli("render", "a.yaml", scene_file(BALL + "\nfit: {target: out/a.png}", "b.yaml"))
    assert outcome.code == 2 and "out/a.png: the output would replace this input" in outcome.err


def test_python_writes_what_the_command_does(cli, scene_file):
    options = {"orbit": 1, "fps": 2, "elevation": 30, "swing": 90, "scale": 2, "outputs": "color,normal"}
    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    printed = cli("render", scene_file(BALL), "-o", "a/%d.png", *flags, "--json").json
    scene = renderkit.load("scene.yaml")
    before = scene.render().color
    assert renderkit.render(scene, "b/%d.png", **options).keys() == printed.keys() - {"scene"}
    assert [Path("b", name).read_bytes() for name in files("b")] == [
        Path("a", name).read_bytes() for name in files("a")
    ]
    assert np.array_equal(scene.render().color.detach().cpu(), before.detach().cpu())


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": "colour"},
        {"at": -1},
        {"orbit": 0},
        {"swing": "round", "orbit": 1},
        {"elevation": 91},
        {"cameras": []},
    ],
)
def test_python_refuses_a_wrong_option_by_its_name(scene_file, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        renderkit.render(scene_file(BALL), "a.png", **options)
