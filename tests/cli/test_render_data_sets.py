"""`renderkit render --cameras`, and the transforms.json of numbered images."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import renderkit
from renderkit import ops
from renderkit.io.captures import read_capture
from renderkit.io.images.reader import read_image
from renderkit.rendering.cameras import read_cameras
from renderkit.rendering.config import RenderConfig
from renderkit.scene.module import get_background
from renderkit.train import Dataset
from tests import captures
from tests.capture_files import look_at, transform_matrix, write_colmap_text, write_transforms
from tests.cli.test_commands import modules_after

BALL = """
image: {size: 48x32, background: "#203040"}
objects:
  ball: {type: spheres, positions: [[0, 0, 0], [0.9, 0.5, 0]], radii: [0.7, 0.3], colors: [red, blue]}
"""
MOVES = "objects.ball.keyframes=[{time: 0}, {time: 1, transform: {translate: [0, 1, 0]}}]"
SCALED = [[2, 0, 0, 0], [0, -2, 0, 0], [0, 0, -2, 8], [0, 0, 0, 1]]
TO_WORLD = np.array([[0, -3, 0, 50], [3, 0, 0, -20], [0, 0, 3, 7], [0, 0, 0, 1.0]])


def pixels(path):
    return read_image(Path(path)).pixels


def transforms(folder="out"):
    return json.loads(Path(folder, "transforms.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def positions(folder="out"):
    return np.array([frame["transform_matrix"] for frame in transforms(folder)["frames"]])[:, :3, 3]


def assert_same_images(first, second, count):
    for index in range(count):
        assert np.abs(pixels(f"{first}/{index:04d}.png") - pixels(f"{second}/{index:04d}.png")).mean() < 1e-3


@pytest.fixture
def true_scene(cwd):
    """The scene that the photos of `tests.captures` show."""
    arrays = dict(
        zip(("means", "quats", "scales", "opacities", "colors"), captures.true_gaussians(), strict=True)
    )
    return renderkit.load({"objects": {"a": {"type": "gaussians3d", **arrays}}}, device="cpu")


def test_a_captures_cameras_show_its_photos_through_scene_to_capture(cli, true_scene, device):
    captures.write_capture(to_world=TO_WORLD)
    true_scene.scene_to_capture = TO_WORLD
    true_scene.save("true.yaml")
    Path("capture/images/003.png").unlink()
    outcome = cli("render", "true.yaml", "--cameras", "capture", "--json", "--device", device)
    assert (outcome.json["frames"], outcome.json["transforms"]) == (captures.VIEWS, "out/transforms.json")
    for index, viewmat in enumerate(captures.viewmats()):
        photo = captures.render_view(captures.camera(viewmat)).clip(0, 1)
        assert np.abs(pixels(f"out/{index:04d}.png") - photo).mean() < 2e-3
    with pytest.warns(UserWarning, match="missing"):
        given = read_capture(Path("capture")).images[0]
    written = read_capture(Path("out")).images[0]
    assert written.viewmat == pytest.approx(given.viewmat) and written.intrinsics == given.intrinsics
    assert transforms()["frames"][3]["camera_name"] == "003.png"


def test_cameras_have_the_size_of_photos_that_were_downscaled(cli, true_scene):
    full = "PINHOLE", [4 * side for side in captures.SIZE], [4 * value for value in captures.PINHOLE]
    captures.write_capture(intrinsics=full)
    true_scene.save("true.yaml")
    Path("capture/images/000.png").unlink()
    assert cli("render", "true.yaml", "--cameras", "capture").code == 0
    for index, viewmat in enumerate(captures.viewmats()):
        photo = captures.render_view(captures.camera(viewmat)).clip(0, 1)
        assert np.abs(pixels(f"out/{index:04d}.png") - photo).mean() < 2e-3


@pytest.mark.slow
def test_a_runs_cameras_are_those_of_its_capture(cli):
    lens = "SIMPLE_RADIAL", captures.SIZE, (70, 32, 24, 0.1)
    captures.write_capture(to_world=TO_WORLD, intrinsics=lens)
    assert cli("fit", "capture", "-o", "run", "--steps", 30, "--count", 300).code == 0
    outcome = cli("render", "run", "--cameras", "capture")
    assert "17 camera(s) have lens distortion" in outcome.err
    for cameras in ("run", "run/cameras.json"):
        assert cli("render", "run", "--cameras", cameras, "-o", "again").code == 0
        assert_same_images("out", "again", captures.VIEWS)
    assert transforms("again")["test_filenames"] == ["0000.png", "0008.png", "0016.png"]
    cli("render", "run", "--orbit", 0.3, "-o", "orbit/%d.png")
    assert (cli("eval", "run", "orbit", "--json").json["psnr"] or np.inf) > 50


def test_cameras_need_no_photos_and_keep_their_own_sizes_and_models(cli, scene_file, cwd):
    lenses = {
        "c": ("OPENCV_FISHEYE", "fisheye", 20, 20, 12, 13),
        "a": ("OPENCV", "pinhole", 40, 24, 30, 34),
        "b": ("ORTHOPHOTO", "ortho", 16, 30, 7, 8),
    }
    viewmat, frames = look_at((1, 1, 3), up=(0, 1, 0)), []
    for name, (model, _, w, h, fx, fy) in lenses.items():
        keys = {"camera_model": model, "w": w, "h": h, "fl_x": fx, "fl_y": fy, "cx": w / 3, "cy": h / 2 + 2}
        frames.append(
            {"file_path": f"{cwd}/gone/{name}.png", "transform_matrix": transform_matrix(viewmat), **keys}
        )
    scene_file(json.dumps({"frames": frames}), "poses.json")
    assert (
        cli("render", scene_file(BALL).absolute(), "--cameras", cwd / "poses.json", "-o", cwd / "out").code
        == 0
    )
    scene = renderkit.load("scene.yaml", device="cpu")
    for index, (_, (_, model, w, h, fx, fy)) in enumerate(sorted(lenses.items())):
        expected = scene.render(camera=captures.camera(viewmat, (fx, fy, w / 3, h / 2 + 2), (w, h), model))
        assert np.abs(pixels(f"out/{index:04d}.png") - expected.color.detach().numpy()).mean() < 2e-3
    assert cwd.name not in Path("out/transforms.json").read_text()
    cli("render", "scene.yaml", "--cameras", "out", "-o", "again")
    assert_same_images("out", "again", 3)
    assert "ORTHOPHOTO is not supported in a fit" in cli("fit", "out").err
    assert "differ in size" in cli("render", "scene.yaml", "--cameras", "out", "-o", "a.gif").err
    cli("render", "scene.yaml", "--cameras", "out", "-o", "half", "--scale", 0.5)
    assert [transforms("half")["frames"][0][key] for key in ("w", "h", "fl_y", "cy")] == [20, 12, 17, 7]


@pytest.mark.parametrize(("shape", "count"), [("sphere", 200), ("hemisphere", 100)])
def test_both_shapes_are_as_dense_by_default(shape, count):
    assert read_cameras(RenderConfig(cameras=shape)).count == count


def test_a_panorama_gives_six_faces(cli, scene_file):
    write_colmap_text(Path("pano"), ["a.jpg"], [look_at((3, 0, 0))], "EQUIRECTANGULAR", (64, 32), (64, 32))
    assert cli("render", scene_file(BALL), "--cameras", "pano", "--json").json["frames"] == 6
    assert [bool(np.ptp(pixels(f"out/000{face}.png")[..., 0])) for face in range(6)] == [True] + [False] * 5


@pytest.mark.parametrize("camera", ["{}", "{model: ortho}", "{model: fisheye, fov: 120}", "{up: z}"])
def test_a_sphere_has_the_subject_whole_in_every_view(cli, scene_file, camera):
    cli(
        "render",
        scene_file(BALL),
        "--cameras",
        "sphere:24",
        "--set",
        f"camera={camera}",
        "--outputs",
        "color,alpha",
    )
    for index in range(24):
        alpha = pixels(f"out/{index:04d}.alpha.png")[..., 0]
        assert alpha.mean() > 0.04 and not alpha[[0, -1]].any() and not alpha[:, [0, -1]].any()
    offsets = positions() - (0.25, 0.05, 0)
    assert np.ptp(np.linalg.norm(offsets, axis=1)) < 1e-4
    assert np.linalg.norm(offsets.mean(0)) < 0.05 * np.linalg.norm(offsets[0])


def test_a_hemisphere_keeps_the_cameras_distance_and_every_eighth_view_stands_alone(cli, scene_file):
    camera = "camera={position: [1, 0, 4], look_at: [1, 0, 0], up: z}"
    cli("render", scene_file(BALL), "--cameras", "hemisphere", "--set", camera, "--size", "4x4")
    offsets = positions() - (1, 0, 0)
    assert np.linalg.norm(offsets, axis=1) == pytest.approx([4] * 100) and offsets[:, 2].min() > 0
    nearest = np.linalg.norm(offsets[::8, None] - offsets, axis=2).argsort(1)[:, 1:5]
    assert (nearest % 8 == 0).mean() < 0.15


@pytest.mark.parametrize(
    "options",
    [
        "--orbit 1 --fps 3",
        f"--fps 2 --set '{MOVES}'",
        f"--orbit 1 --fps 3 --set '{MOVES}'",
        f"--cameras sphere:3 --at 0.5 --set '{MOVES}'",
        "--fps 2 --set 'camera.keyframes=[{time: 0, fov: 30}, {time: 1, fov: 60, position: [3, 1, 3]}]'",
        f"--orbit 1 --fps 3 --set 'camera={{model: ortho, viewmat: {SCALED}}}'",
    ],
)
def test_any_sequence_can_be_rendered_again_from_its_transforms(cli, scene_file, options):
    words = shlex.split(options)
    assert cli("render", scene_file(BALL), "-o", "out/%04d.png", *words).code == 0
    moves = ["--set", MOVES] * ("ball" in options)
    assert cli("render", "scene.yaml", "--cameras", "out", "-o", "again", *moves).code == 0
    assert_same_images("out", "again", 3)
    assert np.ptp([pixels(f"out/000{index}.png") for index in range(3)], axis=0).max() > 0.2
    times = [frame.get("time") for frame in transforms()["frames"]]
    expected = [0.5] * 3 if "--at" in words else [0, 1 / 3, 2 / 3] if "--orbit" in words else [0, 0.5, 1]
    assert times == (expected if moves else [None] * 3)


@pytest.mark.parametrize(("suffix", "scale"), [("png", 1), ("png", 500), ("jpg", 0.01), ("exr", 3)])
def test_a_fit_reads_the_maps_back_as_the_true_surface(cli, scene_file, suffix, scale):
    """The ball is a unit sphere about the origin, in a capture's coordinates of another scale."""
    ball = {"type": "spheres", "positions": [0, 0, 0], "radii": 1, "colors": "orange"}
    scene = renderkit.load({"image": {"size": [64, 48]}, "objects": {"ball": ball}})
    scene.scene_to_capture = np.diag([scale, scale, scale, 1])
    renderkit.render(scene, f"out/%02d.{suffix}", cameras="sphere:40", outputs="color,depth,normal,alpha")
    data = Dataset.from_capture("out", device="cpu")
    to_capture = data.capture.to_capture
    assert data.capture.depth_kind == "metric"
    for view in (data.train[0], data.train[17], data.test[2]):
        depth, (viewmat, K) = view.targets["depth"].numpy(), (one.double().numpy() for one in view.camera[:2])
        rows, columns = np.nonzero(depth)
        local = np.stack([columns + 0.5, rows + 0.5, np.ones(len(rows))], 1) @ np.linalg.inv(K).T
        local *= depth[rows, columns, None]
        points = to_capture.apply((local - viewmat[:3, 3]) @ viewmat[:3, :3]) / scale
        assert len(points) > 1000 and np.abs(np.linalg.norm(points, axis=1) - 1).max() < 2e-3
        normals = (
            view.targets["normal"].numpy()[rows, columns] @ viewmat[:3, :3] @ to_capture.rotation_matrix().T
        )
        assert np.median((normals * points).sum(1)) > 0.999
    assert (transforms()["depth_unit_scale_factor"] == 0.001) == (scale == 1)
    assert cli("info", "out").err == ""


def test_a_renders_depth_is_metric_even_where_its_views_disagree(cli, root):
    """The expected depth of soft Gaussians moves with the view, which would pass for an estimator's."""
    cli(
        "render",
        root / "configs/lily.yaml",
        "--cameras",
        "sphere:9",
        "--scale",
        0.1,
        "--outputs",
        "color,depth",
    )
    data = Dataset.from_capture("out", device="cpu")
    stored = np.array(Image.open("out/0001.depth16.png")) / 1000
    assert data.capture.depth_kind == "metric"
    assert data.train[0].targets["depth"].numpy() * data.capture.to_capture.scale == pytest.approx(
        stored, rel=1e-5
    )


def test_depth_is_whole_millimetres_and_what_overflows_is_counted(cli, scene_file):
    sky = "objects.sky={type: spheres, positions: [9, 0, -95], radii: 2}"
    camera = "camera={position: [0, 0, 3], look_at: [0, 0, 0]}"
    orbit = "--orbit", 1, "--fps", 1, "-o", "%d.png", "--outputs", "depth", "--size", "49x33"
    cli("render", scene_file(BALL), "--set", camera, *orbit)
    depth = np.array(Image.open("0.depth16.png"))
    assert (depth.dtype, depth[16, 24], depth[0, 0]) == (np.uint16, 2300, 0)
    assert transforms(".")["frames"][0]["depth_file_path"] == "0.depth16.png"
    cli("render", "scene.yaml", "--set", camera, "--set", sky, *orbit)
    assert (
        transforms(".")["depth_unit_scale_factor"] == 0.01
        and np.array(Image.open("0.depth16.png"))[16, 24] == 230
    )
    means = np.vstack([np.random.RandomState(0).normal(0, 0.2, (300, 3)), [450, 0, -900]])
    cloud = {"type": "gaussians3d", "means": means, "scales": np.array([0.1] * 300 + [3])}
    scene = {
        "image": {"size": [201, 101]},
        "camera": {"position": [0, 0, 3], "look_at": [0, 0, 0]},
        "objects": {"a": cloud},
    }
    with pytest.warns(UserWarning, match=r"pixel\(s\) are further than 65.534, and are written as unknown"):
        renderkit.render(scene, "%d.png", orbit=1, fps=1, outputs="depth")


@pytest.mark.slow
def test_a_data_set_trains_back(cli, root, device):
    cli(
        "render",
        root / "configs/lily.yaml",
        "--cameras",
        "hemisphere:40",
        "--size",
        "64x40",
        "--device",
        device,
    )
    summary = cli(
        "fit", "out", "-o", "run", "--steps", 600, "--count", 2000, "--device", device, "--json"
    ).json
    assert summary["psnr"] > 30
    assert get_background(renderkit.load("run")) == pytest.approx([6 / 255, 32 / 255, 43 / 255])


def test_only_our_own_transforms_are_replaced_and_before_any_work(cli, scene_file, cwd):
    command = "render", scene_file(BALL), "--cameras", "sphere:2"
    assert cli(*command).code == 0 == cli(*command).code
    assert transforms()["generator"].startswith("renderkit")
    edited = (cwd / "out/transforms.json").read_text().replace('"w": 48', '"w": 49')
    for text in (edited, '{"frames": []}'):
        shutil.rmtree("out")
        scene_file(text, "out/transforms.json")
        outcome = cli(*command)
        assert outcome.code == 2 and "out/transforms.json: is there already" in outcome.err
        assert [path.read_text() for path in (cwd / "out").iterdir()] == [text]
    assert cli(*command, "--overwrite").code == 0 and len(transforms()["frames"]) == 2


@pytest.mark.parametrize("output", ["capture", "capture/images/%03d.png"])
def test_the_cameras_own_capture_is_never_replaced(cli, scene_file, output):
    captures.write_capture(write=write_transforms)
    outcome = cli("render", scene_file(BALL), "--cameras", "capture", "-o", output, "--overwrite")
    assert outcome.code == 2 and "would replace this input" in outcome.err


@pytest.mark.parametrize(
    ("cameras", "output"),
    [
        ("capture", "capture"),
        ("capture/sparse/0", "capture"),
        ("capture/transforms_test.json", "capture/images/%03d.png"),
        ("capture/transforms_test.json", "capture/images"),
    ],
)
def test_nor_are_its_other_pose_files_and_splits(cli, scene_file, cameras, output):
    captures.write_capture()
    frames = transforms(captures.write_capture(write=write_transforms))
    frames["frames"] = [frames["frames"][0] | {"file_path": "test/0.png"}]
    scene_file(json.dumps(frames), "capture/transforms_test.json")
    before = contents("capture")
    outcome = cli("render", scene_file(BALL), "--cameras", cameras, "-o", output, "--overwrite")
    assert outcome.code == 2 and ("would replace this input" in outcome.err or "lie among" in outcome.err)
    assert contents("capture") == before


def test_renders_inside_a_capture_are_not_part_of_it(cli, scene_file):
    captures.write_capture()
    for output in ("capture", "capture", "capture/renders", "capture/renders"):
        assert cli("render", scene_file(BALL), "--cameras", "capture/sparse/0", "-o", output).code == 0


def test_a_data_set_that_was_trained_on_is_no_earlier_render(cli, scene_file):
    cli("render", scene_file(BALL), "--cameras", "sphere:9", "-o", "data", "--outputs", "color,normal")
    assert cli("fit", "data", "-o", "run", "--steps", 5, "--count", 200).code == 0
    scene_file(BALL + "fit: {target: data}", "names_it.yaml")
    before = contents("data")
    for command in (
        "run --cameras run -o data",
        "scene.yaml --cameras run/cameras.json -o data --overwrite",
        "run --cameras sphere:9 -o data",
        "run/splats.ply -o data/0003.png",
        "run -o data/0003.png --outputs normal",
        "names_it.yaml --cameras sphere:9 -o data",
    ):
        outcome = cli("render", *command.split())
        assert outcome.code == 2 and "would replace this input" in outcome.err, command
    with pytest.raises(ValueError, match="would replace this input"):
        renderkit.render("run", "data", cameras="sphere:9")
    assert contents("data") == before
    assert [cli("render", "run", "-o", "data/view.png").code for _ in range(2)] == [0, 0]
    assert cli("render", "run", "--cameras", "sphere:9", "-o", "data", "--overwrite").code == 0


def test_a_scene_in_memory_spares_what_it_was_trained_on(scene_file, monkeypatch):
    renderkit.render(scene_file(BALL), "data", cameras="sphere:9")
    fitted = renderkit.fit("data", steps=2, count=200).scene
    renderkit.fit("data", "run", steps=2, count=200)
    scenes = fitted, renderkit.load("run"), renderkit.load(scene_file(BALL + "fit: {target: data}"))
    monkeypatch.chdir("data")
    before = contents(".")
    for scene in scenes:
        with pytest.raises(ValueError, match="would replace this input"):
            renderkit.render(scene, ".", cameras="sphere:9")
    assert contents(".") == before
    assert renderkit.render(fitted, ".", cameras="sphere:9", overwrite=True)["frames"] == 9


def test_a_runs_capture_is_known_wherever_it_lies(cli, scene_file):
    cli("render", scene_file(BALL), "--cameras", "sphere:9", "-o", "project/data")
    scene_file("{objects: {a: {type: points}}, fit: {target: data}}", "project/fit.yaml")
    assert cli("fit", "project/fit.yaml", "-o", "run", "--steps", 2, "--count", 200).code == 0
    Path("project/data").rename("moved")
    cli("render", "scene.yaml", "--cameras", "sphere:9", "-o", "data", "--set", "objects.ball.colors=green")
    before = contents("moved")
    for options in ("run --cameras sphere:2 -o moved/a.png", "scene.yaml --cameras run -o moved --overwrite"):
        assert "would replace this input" in cli("render", *options.split()).err
    assert contents("moved") == before


def test_a_capture_at_the_typed_path_is_the_runs_unless_another_has_its_photo(cli, scene_file, monkeypatch):
    cli("render", scene_file(BALL), "--cameras", "sphere:9", "-o", "data")
    cli("fit", "data", "-o", "run", "--steps", 2, "--count", 200)
    cli("render", "scene.yaml", "--cameras", "sphere:3", "-o", "other/data")
    monkeypatch.chdir("other")
    command = "render", "../run", "--cameras", "../run", "-o"
    assert (cli(*command, "../data").code, cli(*command, "data").code) == (2, 0)
    summary = json.loads(Path("../run/summary.json").read_text())
    assert summary.pop("photo")["path"] == "0004.png"
    Path("../run/summary.json").write_text(json.dumps(summary))  # as in a run of 0.1.0
    assert (cli(*command, "../data").code, cli(*command, "data").code) == (2, 2)


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_renders_are_not_put_where_they_would_pass_for_missing_photos(cli, scene_file, options):
    captures.write_capture(write=write_transforms)
    before = sorted(Path("capture").rglob("*"))
    outcome = cli("render", scene_file(BALL), "--cameras", "capture", "-o", "capture/images", *options)
    assert outcome.code == 2 and "would lie among the capture's photos" in outcome.err
    assert sorted(Path("capture").rglob("*")) == before


@pytest.mark.parametrize(
    "other", [["--cameras", "hemisphere:3"], ["--scale", "2"], ["--at", "1"], ["--set", "camera.fov=30"]]
)
def test_maps_join_earlier_colours_only_if_they_show_the_same_views(cli, scene_file, cwd, other):
    command = "render", scene_file(BALL), "--cameras", "sphere:3", "--set", MOVES
    cli(*command)
    before = {path: path.read_bytes() for path in (cwd / "out").iterdir()}
    outcome = cli(*command, "--outputs", "depth", *other)
    assert outcome.code == 2 and "out/0000.png: shows another view" in outcome.err
    assert {path: path.read_bytes() for path in (cwd / "out").iterdir()} == before
    outcome = cli(*command, "--outputs", "depth")
    assert outcome.code == 0 and "warning" not in outcome.err
    assert read_capture(Path("out")).images[0].priors == {"depth": Path("out/0000.depth16.png")}


def test_maps_that_are_added_keep_the_earlier_maps_unit_and_background(cli, scene_file):
    command = "render", scene_file(BALL), "--cameras", "sphere:3", "--set", "objects.ball.transform.scale=100"
    cli(*command, "--outputs", "color,depth,normal", "-o", "whole")
    cli(*command, "--outputs", "color,depth")
    cli(*command, "--outputs", "normal", "--set", "image.background=red")
    assert transforms() == transforms("whole") and transforms()["depth_unit_scale_factor"] > 1e-3
    cli(*command)
    assert read_capture(Path("out")).images[0].priors == {}  # new colours may show another scene


def test_maps_of_only_some_views_are_refused(cli, scene_file):
    command = "render", scene_file(BALL), "--set", MOVES, "--fps", 2, "-o", "out/%04d.png"
    cli(*command)
    before = contents("out")
    first = transforms() | {"frames": transforms()["frames"][:2], "generator": ""}
    outcome = cli(*command, "--cameras", scene_file(json.dumps(first), "few/a.json"), "--outputs", "alpha")
    assert outcome.code == 2 and "lists 3 images, and these maps are of only 2" in outcome.err
    assert contents("out") == before


def test_a_second_sequence_in_a_folder_says_that_it_takes_the_transforms(cli, scene_file):
    command = "render", scene_file(BALL), "--cameras", "sphere:2", "-o"
    assert "warning" not in cli(*command, "a.png").err + cli(*command, "a.png").err
    assert "a.0000.png and the rest of its sequence lose their cameras" in cli(*command, "b.png").err
    assert "a.0000.png: is left from a render whose" in cli(*command, "a.png", "--outputs", "alpha").err


def test_images_that_cannot_be_written_leave_the_earlier_data_set_whole(cli, scene_file):
    command = "render", scene_file(BALL), "--cameras", "sphere:2", "-o", "out/%d.jpg"
    cli(*command)
    before = transforms()
    assert "JPEG has no alpha" in cli(*command, "--set", "image.background=transparent").err
    assert transforms() == before


def test_a_renders_cameras_keep_their_numbers_without_leading_zeros(cli, scene_file):
    cli("render", scene_file(BALL), "--cameras", "sphere:12", "-o", "first/%d.png")
    cli("render", "scene.yaml", "--cameras", "first")
    assert positions() == pytest.approx(positions("first"), abs=1e-5)


@pytest.mark.parametrize(("time", "expected"), [("0.5", 0.5), (-1, 0), (None, None), ("noon", "error")])
def test_a_cameras_time_is_read_or_refused(cli, scene_file, time, expected):
    frame = {"file_path": "a", "time": time, "transform_matrix": np.eye(4).tolist()}
    path = scene_file(json.dumps({"w": 8, "h": 8, "fl_x": 8, "frames": [frame]}), "path.json")
    outcome = cli("render", scene_file(BALL), "--cameras", path, "--set", MOVES)
    if expected == "error":
        assert outcome.code == 2 and "a: time must be a number of seconds, found 'noon'" in outcome.err
    else:
        assert transforms()["frames"][0].get("time") == expected


def test_a_shorter_sequence_lists_only_its_own_frames(cli, scene_file):
    cli("render", scene_file(BALL), "--cameras", "sphere:4", "--outputs", "color,depth")
    assert (
        "out/0002.png and any after it are left" in cli("render", "scene.yaml", "--cameras", "sphere:2").err
    )
    with pytest.warns(UserWarning, match="has no pose for 2 photo"):
        assert [(image.name, image.priors) for image in read_capture(Path("out")).images] == [
            ("0000.png", {}),
            ("0001.png", {}),
        ]


def test_a_sequence_that_is_cut_short_leaves_no_transforms_of_other_cameras(scene_file, cwd):
    def interrupt(done, status):
        raise KeyboardInterrupt

    renderkit.render(scene_file(BALL), "out", cameras="sphere:3")
    with pytest.raises(KeyboardInterrupt):
        renderkit.render("scene.yaml", "out", cameras="hemisphere:3", progress=interrupt)
    assert not (cwd / "out/transforms.json").exists()
    renderkit.render("scene.yaml", "out", cameras="sphere:3")
    before = transforms()
    with pytest.raises(KeyboardInterrupt):
        renderkit.render("scene.yaml", "out", cameras="sphere:3", outputs="depth", progress=interrupt)
    assert transforms() == before


def test_python_takes_a_batch_of_cameras(scene_file, device):
    scene = renderkit.load(scene_file(BALL), device=device)
    eyes = torch.tensor([[0.0, 0, 4], [3, 2, 1]], device=device)
    cameras = ops.Camera.look_at(eyes, [0, 0, 0], width=20, height=10)
    assert renderkit.render(scene, "out", cameras=cameras)["frames"] == 2
    assert positions() == pytest.approx(eyes.cpu().numpy(), abs=1e-5)
    expected = scene.render(camera=cameras).color[1].detach().cpu().numpy()
    assert np.abs(pixels("out/0001.png") - expected).mean() < 2e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cameras sphere:0", "expected 1 to 100,000 views"),
        ("--cameras sphere:many", "expected 1 to 100,000 views"),
        ("--cameras shpere:9", "did you mean 'sphere'?"),
        ("--cameras gone", "gone: no such file or folder"),
        ("--cameras run", "has no cameras.json"),
        ("--cameras scene.yaml", "is not a capture"),
        ("--cameras cameras.json", "as another trainer writes; name the capture"),
        ("--cameras sizeless.json", "has no w and h, and no photo"),
        ("--cameras sphere --orbit 1", "--orbit: not allowed with --cameras"),
        ("--cameras sphere --elevation 1", "--elevation: not allowed with --cameras"),
        ("--cameras sphere -o a.avi", "the suffix picks the format"),
        ("--cameras sphere --set 'objects.ball={type: gaussians2d, means: [1, 1]}'", "has no 3D objects"),
        ("--at 1 -o a.gif", "--at: stops the time"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, scene_file, cwd, options, message):
    frame = {"file_path": "a", "transform_matrix": np.eye(4).tolist()}
    scene_file(json.dumps({"camera_angle_x": 1, "frames": [frame]}), "sizeless.json")
    scene_file('[{"id": 0, "img_name": "a"}]', "cameras.json")
    scene_file(BALL, "run/scene.yaml")
    outcome = cli("render", scene_file(BALL), *shlex.split(options))
    assert outcome.code == 2 and message in outcome.err
    assert len([*cwd.iterdir()]) == 4


@pytest.mark.slow
def test_a_refusal_imports_no_torch(root, scene_file, cwd):
    captures.write_capture(write=write_transforms)
    words = modules_after(
        root, "render", cwd / scene_file(BALL), "--cameras", cwd / "capture", "-o", cwd / "capture"
    )
    assert "renderkit.rendering.plan" in words and "torch" not in words
