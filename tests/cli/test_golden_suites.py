"""Camera paths, folders of scenes, and the files that `renderkit test` and `diff` write."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.testing import assert_matches_golden

MOVING = """
image: {size: 24x24}
camera:
  look_at: [0, 0, 0]
  keyframes: [{time: 0, position: [0, 0, 3]}, {time: 2, position: [3, 0, 0]}, {time: 3, position: [0, 2, -2]}]
objects:
  dots: {type: gaussians3d, means: [[0.5, 0, 0], [0, 0.4, 0.3]], scales: 0.2, colors: [red, teal]}
"""
GOLDEN = ("--golden", "gold")


def dot(color):
    return f"image: {{size: 16x16}}\nobjects: {{dot: {{type: gaussians2d, means: [8, 8], colors: {color}}}}}"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("old", "new"),
    [("[0, 2, -2]", "[0, 2.2, -2]"), ("[3, 0, 0]}", "[3, 0, 0], fov: 50}"), ("time: 3", "time: 4")],
)
def test_a_change_to_a_later_keyframe_fails(cli, scene_file, old, new):
    scene = scene_file(MOVING)
    assert cli("test", scene, *GOLDEN, "--update").code == cli("test", scene, *GOLDEN).code == 0
    assert files("gold") == ["scene.png", "scene@1s.png", "scene@2.5s.png", "scene@2s.png", "scene@3s.png"]
    assert_matches_golden(scene, "gold/scene.png")
    scene_file(MOVING.replace(old, new))
    outcome = cli("test", scene, *GOLDEN, "--json")
    assert (outcome.code, outcome.json["failed"]) == (1, 1)
    assert outcome.json["orphans"] == (["gold/scene@2.5s.png"] if "time" in old else [])
    assert any("@3s.actual" in name for name in files("renderkit-failures"))
    for actual in (scene, renderkit.load(scene)):
        with pytest.raises(AssertionError, match=r"^at [\d.]+ s: "):
            assert_matches_golden(actual, "gold/scene.png")
    scene_file(MOVING)
    assert (cli("test", scene, *GOLDEN).code, files("renderkit-failures")) == (0, [])


def test_a_frame_is_that_of_the_video(cli, scene_file):
    cli("test", scene_file(MOVING), *GOLDEN, "--update")
    cli("render", "scene.yaml", "--fps", 2, "-o", "%d.png")
    assert cli("diff", "5.png", "gold/scene@2.5s.png").code == 0


def test_a_loaded_scene_may_have_a_still_alone(cli, scene_file):
    cli("render", scene_file(MOVING), "-o", "still.png")
    assert_matches_golden(renderkit.load("scene.yaml"), "still.png")
    with pytest.raises(AssertionError, match=r"still@1s\.png is missing"):
        assert_matches_golden("scene.yaml", "still.png")


@pytest.fixture
def suite(cli, scene_file):
    for name, color in {"a/basic": "red", "b/basic": "blue", "basic": "lime", "b/c/deep": "red"}.items():
        scene_file(dot(color), f"scenes/{name}.yaml")
    assert cli("test", "scenes", *GOLDEN, "--update").code == 0


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("scenes", 4),
        ("scenes/b", 2),
        ("scenes/a/basic.yaml", 1),
        ("scenes/basic.yaml scenes/b/c/deep.yaml", 2),
        ("scenes/a scenes/b scenes/a", 3),
    ],
)
def test_golden_images_mirror_the_folders_for_any_part_of_a_suite(cli, suite, arguments, count):
    assert files("gold") == ["a/basic.png", "b/basic.png", "b/c/deep.png", "basic.png"]
    outcome = cli("test", *arguments.split(), *GOLDEN, "--json")
    assert (outcome.code, outcome.json["passed"], outcome.err) == (0, count, "")


@pytest.mark.parametrize("arguments", ["scenes/a scenes/b", "scenes/a/basic.yaml scenes/b/basic.yaml"])
def test_arguments_that_share_a_name_get_their_folders(cli, suite, arguments):
    assert cli("test", *arguments.split(), "--golden", "new", "--update").code == 0
    assert files("new")[:2] == ["a/basic.png", "b/basic.png"]
    assert cli("test", *arguments.split(), "--golden", "new").code == 0


@pytest.mark.parametrize("golden", ["scenes", "."])
def test_golden_images_may_lie_beside_or_above_the_scenes(cli, suite, golden):
    cli("test", "scenes", "--golden", golden, "--update")
    assert Path(golden, "a/basic.png").exists()
    assert cli("test", "scenes/a", "--golden", golden).code == 0


def test_a_name_that_is_unique_may_have_its_golden_image_at_the_top(cli, suite):
    shutil.move("gold/b/c/deep.png", "gold/deep.png")
    assert cli("test", "scenes", *GOLDEN).code == 0
    Path("gold/a/basic.png").unlink()
    assert "gold/a/basic.png is missing" in cli("test", "scenes", *GOLDEN).err


def test_orphans_are_reported_and_left(cli, suite, scene_file):
    Path("scenes/b/basic.yaml").unlink()
    scene_file("objects: 3", "scenes/basic.yaml")
    outcome = cli("test", "scenes", *GOLDEN, "--update", "--json")
    assert outcome.json["orphans"] == ["gold/b/basic.png"] and Path("gold/b/basic.png").exists()
    assert "warning: no scene uses 1 golden image(s): gold/b/basic.png" in outcome.err
    assert cli("test", "scenes/a", *GOLDEN, "--json").json["orphans"] == []


@pytest.mark.parametrize("other", ["a.yml", "a@1s.yaml"])
def test_scenes_that_would_share_a_golden_image_are_refused(cli, scene_file, other):
    scene_file(dot("red"), "scenes/a.yaml"), scene_file(dot("red"), f"scenes/{other}")
    outcome = cli("test", "scenes", "--update")
    assert outcome.code == 2 and "rename" in outcome.err


def test_a_run_goes_by_its_folders_name(cli, target):
    cli("fit", target, "--steps", 2, "-o", "runs/x/one.1")
    cli("test", "runs", *GOLDEN, "--update"), cli("test", "runs/x/one.1", "--golden", "alone", "--update")
    assert (files("gold"), files("alone")) == (["x/one.1.png"], ["one.1.png"])
    assert cli("test", "runs/x/one.1/scene.yaml", *GOLDEN).code == 0


def test_failure_images_mirror_the_folders_and_never_outlast_their_failure(cli, suite):
    red = ("--set", "objects.dot.colors=red")
    cli("test", "scenes", *GOLDEN, *red)
    kinds = ("actual", "difference", "expected")
    assert files("renderkit-failures") == [
        f"{name}.{kind}.png" for name in ("b/basic", "basic") for kind in kinds
    ]
    Path("gold/basic.png").unlink()
    cli("test", "scenes", *GOLDEN)
    assert files("renderkit-failures") == ["basic.actual.png"]


def test_a_users_file_among_the_failure_images_stays(cli, suite):
    Path("mine").mkdir()
    Path("mine/basic.actual.png").write_text("mine")
    outcome = cli("test", "scenes", *GOLDEN, "-o", "mine", "--set", "objects.dot.colors=red")
    assert outcome.code == 1 and "mine/basic.actual.png: is there already" in outcome.err
    assert cli("test", "scenes", *GOLDEN, "-o", "mine").code == 0
    assert Path("mine/basic.actual.png").read_text() == "mine"


def test_assertions_with_one_name_keep_their_failure_images_apart(cwd):
    for folder in "ab":
        assert_matches_golden(np.eye(4), f"{folder}/x.png", update=True)
    with pytest.raises(AssertionError, match=r"renderkit-failures/x\.\*"):
        assert_matches_golden(1 - np.eye(4), "a/x.png")
    assert_matches_golden(np.eye(4), "b/x.png")
    assert len(files("renderkit-failures")) == 3
    with pytest.raises(AssertionError, match=r"renderkit-failures/b/x\.\*"):
        assert_matches_golden(1 - np.eye(4), "b/x.png")


def test_a_report_replaces_only_an_earlier_report(cli, suite):
    test = ("test", "scenes", *GOLDEN, "--junit")
    assert cli(*test, "report.xml").code == cli(*test, "report.xml").code == 0
    assert ElementTree.parse("report.xml").find("testcase").get("name") == "a/basic"
    Path("pom.xml").write_text("mine")
    assert (cli(*test, "pom.xml").code, Path("pom.xml").read_text()) == (2, "mine")
    assert cli(*test, "pom.xml", "--overwrite").code == 0
    assert cli(*test, "scenes/basic.yaml", "--overwrite").code == 2


def test_a_heatmap_replaces_only_an_earlier_render(cli):
    for name in ("red", "blue", "lime"):
        Image.new("RGB", (4, 4), name).save(f"{name}.png")
    diff, photo = ("diff", "red.png", "blue.png", "--heatmap"), Path("lime.png").read_bytes()
    assert cli(*diff, "heat.png").code == cli(*diff, "heat.png").code == 1
    assert (cli(*diff, "lime.png").code, Path("lime.png").read_bytes()) == (2, photo)
    assert cli(*diff, "lime.png", "--overwrite").code == 1 and Path("lime.png").read_bytes() != photo
    assert cli(*diff, "red.png", "--overwrite").code == 2
