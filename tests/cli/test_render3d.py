"""`renderkit render` on 3D objects: extra outputs and videos."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.io.images.reader import read_image
from tests.splat_scenes import centroid

BLOBS = """
image: {size: 48x32}
camera: {position: [0, 0, 4], look_at: [0, 0, 0]}
objects:
  blobs: {type: gaussians3d, means: [[-1, 0, 0], [0, 0.6, 1]], scales: 0.15, colors: [red, blue]}
"""
KEYFRAMES = "camera.keyframes=[{time: 0}, {time: 1, position: [0, 0, 8]}]"


def pixels(path):
    return read_image(Path(path)).pixels


def test_an_exr_keeps_alpha_and_depth_as_they_are(cli, scene_file):
    outcome = cli("render", scene_file(BLOBS), "-o", "a.b.exr", "--outputs", "depth, Alpha,color", "--json")
    assert outcome.json["outputs"] == {"color": "a.b.exr", "alpha": "a.b.alpha.exr", "depth": "a.b.depth.exr"}
    for file, output in zip(
        outcome.json["outputs"].values(), renderkit.load("scene.yaml").render(), strict=True
    ):
        assert np.array_equal(pixels(file).squeeze(), output.detach().cpu().numpy())


def test_depth_in_a_png_runs_from_white_to_dark_gray(cli, scene_file, cwd):
    outcome = cli("render", scene_file(BLOBS), "--outputs", "depth", "--json")
    assert outcome.json["depth_range"] == pytest.approx([3, 4], abs=1e-3)
    assert pixels("out.depth.png")[[8, 16, 31], [24, 14, 47], 0] == pytest.approx([1, 0.1, 0], abs=0.003)
    assert not (cwd / "out.png").exists()


def test_a_2d_scene_has_alpha_and_no_depth(cli, scene_file):
    scene_file("objects: {a: {type: gaussians2d, means: [0.5, 0.5]}}")
    assert cli("render", "scene.yaml", "-o", "%d.png", "--outputs", "alpha,depth").code == 0
    assert (pixels("%d.alpha.png").max(), pixels("%d.depth.png").max()) == (1, 0)


def test_an_orbit_goes_round_once(cli, scene_file, cwd):
    outcome = cli("render", scene_file(BLOBS), "--orbit", 2, "--fps", 2, "-o", "orbit/a.png")
    assert "100%  frame 4 of 4" in outcome.err
    frames = [pixels(file) for file in sorted((cwd / "orbit").glob("*.png"))]
    reds = [centroid(frame[..., 0])[0] for frame in frames]
    assert reds == pytest.approx([14.3, 24, 33.7, 24], abs=0.1)
    cli("render", "scene.yaml")
    assert np.array_equal(pixels("orbit/a.0000.png"), pixels("out.png"))


@pytest.mark.parametrize(
    ("option", "position"), [("", [2, 0, 12**0.5]), ("--swing 180", [4, 0, 0]), ("--swing full", [4, 0, 0])]
)
def test_the_cameras_swing_holds_unless_another_is_given(cli, scene_file, option, position):
    orbit = f"--orbit 2 --fps 2 -o %d.png --set camera.swing=60 {option}"
    assert cli("render", scene_file(BLOBS), *orbit.split()).code == 0
    cli("render", "scene.yaml", "--set", f"camera.position={position}")
    assert pixels("1.png") == pytest.approx(pixels("out.png"), abs=0.004)
    assert np.allclose(pixels("2.png"), pixels("0.png"), atol=0.004) == ("full" not in option)


@pytest.mark.parametrize("sign", [1, -1])
def test_elevation_holds_for_a_still_and_an_orbit(cli, scene_file, sign):
    cli("render", scene_file(BLOBS), "--elevation", 30 * sign, "-o", "still.png")
    cli("render", "scene.yaml", "--elevation", 30 * sign, "--orbit", 2, "--fps", 2, "-o", "%d.png")
    for name, position in (("still.png", [0, 2 * sign, 12**0.5]), ("1.png", [12**0.5, 2 * sign, 0])):
        cli("render", "scene.yaml", "--set", f"camera.position={position}")
        assert pixels(name) == pytest.approx(pixels("out.png"), abs=0.004)


def test_a_swing_goes_half_its_angle_to_each_side(cli, scene_file):
    cli("render", scene_file(BLOBS), "--orbit", 3, "--fps", 2, "-o", "orbit/%d.png")
    cli("render", "scene.yaml", "--orbit", 2, "--fps", 2, "--swing", 120, "-o", "swing/%d.png")
    for swung, sixths in enumerate([0, 1, 0, 5]):
        assert pixels(f"swing/{swung}.png") == pytest.approx(pixels(f"orbit/{sixths}.png"), abs=0.004)


def test_videos_hold_the_frames(cli, scene_file):
    av = pytest.importorskip("av")
    scene_file(BLOBS)
    for output in ([], ["-o", "out.gif"], ["-o", "%d.png"]):
        outcome = cli(
            "render", "scene.yaml", "--orbit", 0.2, "--outputs", "color,alpha", "--scale", 2, "-q", *output
        )
        assert (outcome.code, outcome.out, outcome.err) == (0, "", "")
    for kind in ("", ".alpha"):
        with av.open(f"out{kind}.mp4") as container, Image.open(f"out{kind}.gif") as gif:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            assert (len(frames), gif.n_frames) == (6, 6)
            for index, frame in enumerate(frames):
                gif.seek(index)
                for decoded in (frame, np.array(gif.convert("RGB"))):
                    assert np.abs(decoded / 255 - pixels(f"{index}{kind}.png")).mean() < 0.01


def test_keyframes_give_a_video_with_one_depth_range_or_a_still_of_the_first(cli, scene_file):
    scene_file(BLOBS)
    outcome = cli("render", "scene.yaml", "--set", KEYFRAMES, "--fps", 4, "-o", "%d.png", "--outputs",
                  "color,depth", "--json")  # fmt: skip
    assert (outcome.json["frames"], outcome.json["depth_range"]) == (5, pytest.approx([3, 8], abs=1e-3))
    nearest = [pixels(f"{index}.depth.png").max() for index in range(5)]
    assert nearest == pytest.approx(1 - 0.9 * np.arange(5) / 5, abs=0.003)
    cli("render", "scene.yaml", "--set", KEYFRAMES)
    assert np.array_equal(pixels("out.png"), pixels("0.png"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scene.yaml -o a.gif", "needs a camera path"),
        ("scene.yaml -o %04d.png", "needs a camera path"),
        ("scene.yaml -o a.avi --orbit 1", ".mp4, .gif"),
        ("scene.yaml --fps 10", "is for a video"),
        ("scene.yaml --orbit 0", "a positive number of seconds"),
        ("scene.yaml --orbit nan", "a positive number of seconds"),
        ("scene.yaml --orbit inf", "a positive number of seconds"),
        ("scene.yaml --orbit 1 --fps nan", "--fps: expected"),
        ("scene.yaml --swing 90", "--swing: needs --orbit"),
        ("scene.yaml --orbit 1 --swing 0", "at most 360 degrees"),
        ("scene.yaml --orbit 1 --swing nan", "at most 360 degrees"),
        ("scene.yaml --orbit 1 --swing round", "360 degrees, or full"),
        ("scene.yaml --swing full", "--swing: needs --orbit"),
        ("scene.yaml --elevation 91", "expected -90 to 90 degrees"),
        ("scene.yaml --elevation nan", "expected -90 to 90 degrees"),
        ("scene.yaml --elevation high", "expected -90 to 90 degrees"),
        ("scene.yaml --set camera.elevation=-91", "camera.elevation"),
        ("scene.yaml --set camera.swing=0", "camera.swing"),
        ("flat.yaml --elevation 0", "--elevation: moves the camera, and this scene has no 3D objects"),
        ("scene.yaml --orbit 1e9", "at most 100,000 frames"),
        ("scene.yaml --orbit 1 --fps 0", "--fps: expected"),
        ("scene.yaml --orbit 1 --fps 60 -o a.gif", "at most 50 frames a second"),
        ("scene.yaml --orbit 1 -o a.gif --set image.background=transparent", "a video has no alpha"),
        ("scene.yaml --outputs colour", "did you mean 'color'"),
        ("flat.yaml --orbit 1", "no 3D objects"),
        ("gone.ply", "error: gone.ply: no such file"),
        ("broken.spz", "broken.spz: "),
        ("broken.spz --set objects.broken.up=z", "the choices are model"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, cwd, scene_file, command, message):
    inputs = {
        "scene.yaml": BLOBS,
        "flat.yaml": "objects: {a: {type: gaussians2d, means: []}}",
        "broken.spz": "?",
    }
    for name, text in inputs.items():
        scene_file(text, name)
    outcome = cli("render", *command.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert {path.name for path in cwd.iterdir()} == set(inputs)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_no_video(root, scene_file, cwd, number):
    command = [sys.executable, "-m", "renderkit", "render", cwd / scene_file(BLOBS), "--orbit", "3000"]
    with subprocess.Popen(
        [*command, "-o", cwd / "a.gif"], cwd=root, stderr=subprocess.PIPE, text=True
    ) as process:
        assert "frame 1 " in process.stderr.readline()
        process.send_signal(number)
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 130
    assert [path.name for path in cwd.iterdir()] == ["scene.yaml"]


ONE_GAUSSIAN = "image: {size: 16x16}\nobjects: {a: {type: gaussians3d, means: [0, 0, 0]}}\n"


def test_an_image_with_nothing_in_view_says_so(cli, scene_file):
    assert not cli("render", scene_file(ONE_GAUSSIAN)).err
    done = cli("render", scene_file(ONE_GAUSSIAN + "camera: {position: [0, 0, 3], look_at: [0, 0, 9]}"))
    assert done.code == 0 and "nothing is in view" in done.err


def test_a_singular_view_matrix_is_refused(cli, scene_file):
    done = cli("render", scene_file(ONE_GAUSSIAN + f"camera: {{viewmat: {[[0, 0, 0, 1]] * 4}}}"))
    assert done.code == 2 and "singular" in done.err


def test_intrinsics_need_a_size_even_beside_a_target(cli, scene_file):
    text = (
        ONE_GAUSSIAN.partition("\n")[2]
        + "camera: {K: [[9, 0, 8], [0, 9, 8], [0, 0, 1]]}\nfit: {target: a.png}"
    )
    assert "needs `image.size`" in cli("render", scene_file(text)).err


def test_a_splat_too_large_for_floats_does_not_spoil_the_framing(cli, cwd):
    rows = np.zeros((2, 8), np.float32)
    rows[:, 3:6] = [[0.1], [3e38]]
    rows.view(np.uint8)[:, 24:] = [255, 255, 255, 255, 255, 128, 128, 128]
    rows.tofile(cwd / "two.splat")
    done = cli("render", "two.splat")
    assert (done.code, done.err) == (0, "")


def test_a_damaged_file_is_named_once(cli, cwd):
    (cwd / "cut.splat").write_bytes(bytes(33))
    assert cli("render", "cut.splat").err.count("cut.splat") == 1


def test_names_with_a_percent_sign(cli, scene_file, cwd):
    assert cli("render", scene_file(ONE_GAUSSIAN), "-o", "100%done.png").code == 0
    assert cli("render", "scene.yaml", "-o", "%3d.png", "--orbit", 1, "--fps", 2).code == 0
    assert sorted(path.name for path in cwd.glob("*.png")) == ["000.png", "001.png", "100%done.png"]


def test_images_left_from_a_longer_run_are_warned_of(cli, scene_file):
    assert (
        "warning" not in cli("render", scene_file(ONE_GAUSSIAN), "-o", "%d.png", "--orbit", 1, "--fps", 4).err
    )
    assert (
        "2.png and any after it" in cli("render", "scene.yaml", "-o", "%d.png", "--orbit", 1, "--fps", 2).err
    )
