"""Posing footage that renderkit rendered, whose true cameras are known."""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

import renderkit
from renderkit.errors import InputError
from renderkit.io.captures import read_capture
from tests.capture_files import look_at
from tests.captures import camera
from tests.footage import FOCAL, SIZE, orbit, pan, render_frame, render_frames, rotation_errors, write_video

pycolmap = pytest.importorskip("pycolmap")
pytestmark = pytest.mark.slow

WALK = orbit(17, 100)


def assert_posed_like(capture, truth, degrees=1.0):
    """The capture's images are named by their index in `truth`."""
    images = read_capture(Path(capture)).images
    true = [truth[int(Path(image.name).stem)] for image in images]
    assert rotation_errors([image.viewmat for image in images], true).max() < degrees
    return images


def save_frames(folder, frames, suffix=".png"):
    Path(folder).mkdir(exist_ok=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(f"{folder}/{index}{suffix}")


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A portrait video as a phone stores it: on its side, in HEVC, with a rotation tag."""
    frames = [np.ascontiguousarray(np.rot90(frame)) for frame in render_frames(WALK, SIZE[::-1])]
    path = tmp_path_factory.mktemp("phone") / "clip.mp4"
    return write_video(path, frames, "libx265", prepare=lambda stream: stream.set_display_rotation(-90))


@pytest.fixture(scope="module")
def posed(clip, tmp_path_factory):
    folder, reports = tmp_path_factory.mktemp("posed") / "scan", []
    summary = renderkit.poses(clip, folder, progress=lambda *report: reports.append(report))
    return folder, summary, reports


def test_a_video_gives_its_true_cameras_as_an_ordinary_capture(posed):
    folder, summary, reports = posed
    assert (summary["placed"], summary["frames"], summary["mapper"]) == (17, 17, "global")
    intrinsics = assert_posed_like(folder, WALK)[0].intrinsics
    assert intrinsics.size == SIZE[::-1] and (intrinsics.fx, intrinsics.fy) == pytest.approx(
        (FOCAL, FOCAL), rel=0.03
    )
    assert sorted(path.name for path in folder.iterdir()) == ["images", "poses.json", "sparse"]
    model = pycolmap.Reconstruction(folder / "sparse/0")
    assert (model.num_cameras(), model.num_points3D()) == (1, summary["points"])
    stored = np.array([point.color for point in model.points3D.values()], int)
    model.extract_colors_for_all_images(folder / "images")
    assert np.abs(stored - [point.color for point in model.points3D.values()]).mean() < 5
    fractions = [done for done, _ in reports]
    assert fractions == sorted(fractions) and len(set(fractions)) > 30


def test_a_video_becomes_a_splat_and_a_page_in_two_commands(cli, clip):
    before = snapshot(clip.parent)
    outcome = cli("fit", clip, "--steps", 600)
    assert outcome.code == 0 and "runs/clip/capture: placed 17 of 17 images" in outcome.out
    summary = json.loads(Path("runs/clip/summary.json").read_text())
    assert summary["psnr"] > 24 and summary["poses"]["placed"] == 17
    assert cli("eval", "runs/clip", clip, "--json").json["psnr"] == pytest.approx(summary["psnr"], abs=0.01)
    assert cli("fit", clip, "--resume", "--json").json["psnr"] == summary["psnr"]
    assert cli("convert", "runs/clip", "clip.html").code == 0
    assert snapshot(clip.parent) == before


def test_later_fits_reuse_the_poses_and_lose_no_capture(cli, clip, posed):
    shutil.copytree(posed[0], "runs/scan")
    model = Path("runs/scan/sparse/0/images.bin").read_bytes()
    short = ("--steps", 2, "--count", 500, "--json")
    for options in (["-o", "runs/a"], ["-o", "runs/a", "--overwrite"], ["-o", "far/b", "--init", "runs/a"]):
        summary = cli("fit", clip, *options, *short).json["poses"]
        assert summary["reused"] and summary["output"] == f"{options[1]}/capture"
        assert Path(summary["output"], "sparse/0/images.bin").read_bytes() == model

    record = Path("runs/a/capture/poses.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"digest": "of other footage"}))
    before = snapshot("runs/a/capture")
    assert (
        cli("fit", clip, "-o", "runs/a", "--overwrite", *short).json["poses"]["output"] == "runs/a/capture-2"
    )
    assert snapshot("runs/a/capture") == before


def test_a_model_is_never_given_the_poses_of_other_footage(cli, cwd, clip, posed):
    shutil.copytree(posed[0], "runs/scan")
    shutil.copy(clip, "clip.mp4")
    short = ("--steps", 2, "--count", 500)
    score = cli("fit", "clip.mp4", *short, "--json").json["psnr"]
    Path("clip.mp4").write_bytes(clip.read_bytes() + bytes(8))
    before = snapshot(cwd)
    for command, message in [
        ("fit clip.mp4 --resume", "give --overwrite in place of --resume"),
        ("fit clip.mp4 --init runs/clip -o runs/more", "name its own capture, runs/clip/capture"),
        ("fit clip.mp4 --init runs/clip/splats.ply --overwrite", "name its own capture"),
        ("eval runs/clip clip.mp4", "name its own capture"),
        ("eval runs/scan clip.mp4", "such as RUN/capture"),
    ]:
        refused = cli(*command.split())
        assert (refused.code, message in refused.err) == (2, True), refused.err
    assert snapshot(cwd) == before
    assert cli("eval", "runs/clip", "runs/clip/capture", "--json").json["psnr"] == pytest.approx(
        score, abs=0.01
    )
    shutil.copy("runs/clip/splats.ply", "bare.ply")
    assert "has no camera poses yet" in cli("fit", "clip.mp4", "--init", "bare.ply", "-o", "runs/b").err


def test_init_brings_its_own_poses_to_a_run_that_has_others(cli, clip, posed):
    for run in "ab":
        shutil.copytree(posed[0], f"{run}/capture")
    record = Path("b/capture/poses.json")
    record.write_text(record.read_text().replace('"global"', '"incremental"'))
    short = ("--steps", 2, "--count", 500, "--json")
    assert cli("fit", clip, "-o", "a", *short).code == 0
    for options in (["--init", "a"], ["--init", "a", "--overwrite"], ["--resume"]):
        summary = cli("fit", clip, "-o", "b", *options, *short).json["poses"]
        assert (summary["output"], summary["mapper"]) == ("b/capture-2", "global")


def test_an_edited_capture_serves_its_own_run_and_no_other(cli, clip, posed):
    for folder in ("runs/a/capture", "runs/z"):
        shutil.copytree(posed[0], folder)
    deleted = sorted(Path("runs/a/capture/images").iterdir())[3]
    deleted.unlink()
    short = ("--steps", 2, "--count", 500, "--json")
    own = cli("fit", clip, "-o", "runs/a", *short)
    assert own.json["poses"]["output"] == "runs/a/capture" and "1 of 17 photos are missing" in own.err
    assert cli("eval", "runs/a", clip, "--json").json["psnr"] == pytest.approx(own.json["psnr"], abs=0.01)
    assert cli("fit", clip, "-o", "runs/b", *short).json["poses"]["reused"]
    assert Path("runs/b/capture/images", deleted.name).is_file()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit ph -o ph", "ph: is among the photos"),
        ("fit shoot -o shoot/images/run", "is among the photos"),
        ("poses card -o scan", "name their folder, as in card/DCIM/100A"),
        ("poses raw -o scan", "develop RAW files"),
        ("poses raw/a.DNG -o scan", ".mp4, .mov"),
        ("convert clip.mp4 a.html", "`renderkit fit` makes a run of this video"),
        ("render clip.mp4", "`renderkit fit` makes a run of this video"),
    ],
)
def test_a_slip_is_explained_before_any_posing(cli, cwd, command, message):
    for folder in ("ph", "shoot/images", "card/DCIM/100A", "raw"):
        Path(folder).mkdir(parents=True)
        save_frames(folder, [] if folder == "raw" else np.zeros((3, 8, 8), np.uint8))
    for name in ("raw/a.DNG", "clip.mp4"):
        Path(name).write_bytes(bytes(20))
    before, refused = snapshot(cwd), cli(*command.split())
    assert (refused.code, message in refused.err) == (2, True), refused.err
    assert snapshot(cwd) == before


def test_a_capture_is_replaced_only_on_request_and_never_with_the_users_files(cli, clip, posed):
    shutil.copytree(posed[0], "scan")
    before, fewer = snapshot("scan"), ("poses", clip, "-o", "scan", "--frames", 9)
    assert "(posed earlier)" in cli("poses", clip, "-o", "scan").out
    assert "give --overwrite" in cli(*fewer).err
    Path("broken.mp4").write_text("no video")
    assert cli("poses", "broken.mp4", "-o", "scan", "--overwrite").code == 2
    assert snapshot("scan") == before
    Path("scan/images/notes.txt").write_text("mine")
    assert "already holds images/notes.txt" in cli(*fewer, "--overwrite").err
    Path("scan/images/notes.txt").rename("scan/images/.DS_Store")
    assert (
        cli(*fewer, "--overwrite", "--json").json["placed"] == len(list(Path("scan/images").iterdir())) == 9
    )


def test_shuffled_photos_of_two_lenses_get_a_camera_each(cwd):
    truth, focals = orbit(30, 200)[np.random.RandomState(0).permutation(30)], (FOCAL, 1.3 * FOCAL)
    Path("photos/masks").mkdir(parents=True)
    for index, viewmat in enumerate(truth):
        exif, focal = Image.Exif(), focals[index % 2]
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLength] = focal / 50
        Image.fromarray(render_frames([viewmat], focal=focal)[0]).save(
            f"photos/{index}.jpg", exif=exif, quality=95
        )
    Image.fromarray(np.tile(np.arange(SIZE[0]) >= 60, (SIZE[1], 1))).save("photos/masks/0.png")
    Image.fromarray(render_frames(truth[:1], seed=1)[0]).save("photos/elsewhere.jpg")
    before = snapshot("photos")
    with pytest.warns(UserWarning, match="1 photos could not be placed, and are left out: elsewhere.jpg"):
        summary = renderkit.poses("photos", "scan")
    assert (summary["placed"], summary["cameras"], summary["unplaced"]) == (30, 2, ["elsewhere.jpg"])
    assert summary["pairs"] < 0.7 * 31 * 30 / 2
    for image in assert_posed_like("scan", truth, degrees=2):
        assert image.intrinsics.fx == pytest.approx(focals[int(image.path.stem) % 2], rel=0.03)
        assert image.path.read_bytes() == Path("photos", image.name).read_bytes()
        assert bool(image.mask_path) == (image.name == "0.jpg")
    masked = pycolmap.Reconstruction("scan/sparse/0").find_image_with_name("0.jpg")
    assert min(point.xy[0] for point in masked.points2D) >= 60
    assert snapshot("photos") == before


def test_an_off_center_lens_with_oblong_pixels_is_recovered(cwd):
    rng, true = np.random.RandomState(0), (FOCAL, 1.05 * FOCAL, 112, 68)
    poses = (
        look_at((2 * np.cos(a), 2 * np.sin(a), 2.2), rng.normal(0, 0.2, 3), (*rng.normal(0, 0.2, 2), 1))
        for a in np.linspace(0, 1.5, 18)
    )
    save_frames("photos", [render_frame(camera(viewmat, true, SIZE)) for viewmat in poses])
    renderkit.poses("photos", "scan")
    found = read_capture(Path("scan")).images[0].intrinsics
    assert (found.fx, found.fy, found.cx, found.cy) == pytest.approx(true, abs=4)


def test_a_large_photos_model_is_in_its_own_pixels(cwd):
    save_frames("photos", render_frames(WALK[:6], (2000, 500), 1000, grain=0.4), ".jpg")
    renderkit.poses("photos", "scan")
    model = pycolmap.Reconstruction("scan/sparse/0")
    model.update_point_3d_errors()
    assert (model.cameras[1].width, model.cameras[1].height) == (2000, 500)
    assert model.compute_mean_reprojection_error() < 1


def test_a_scene_that_looks_the_same_from_behind_is_not_folded_in_two(cwd):
    truth = orbit(34, 300)
    renderkit.poses(write_video("clip.mp4", render_frames(truth, symmetric=True)), "scan")
    assert len(assert_posed_like("scan", truth, degrees=3)) == 34


def blurred_frames():
    large = render_frames(WALK[:6], (640, 480), 3.2 * FOCAL)
    return [np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur((12, 0)))) for frame in large]


def bare_wall():
    rng, shading = np.random.RandomState(0), 180 + 20 * np.linspace(0, 1, SIZE[0])[:, None] + np.zeros(3)
    return [(shading + rng.normal(0, 2, (*SIZE[::-1], 1))).astype(np.uint8) for _ in range(8)]


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (lambda: render_frames(pan(12, 60)), "stayed in one spot.*walk around"),
        (lambda: render_frames(WALK[:1]) * 6, "stayed in one spot"),
        (blurred_frames, "too blurred.*more slowly"),
        (bare_wall, "too little texture.*Step back"),
        (
            lambda: render_frames(WALK[:8]) + render_frames(WALK[8:15], seed=1),
            r"two separate scenes.*\(0.0 s to 0.7 s\) and \(0.8 s to 1.4 s\). Trim",
        ),
        (lambda: render_frames(WALK[:2]), "only 2 frame"),
    ],
    ids=["pan", "still", "blur", "wall", "two scenes", "short"],
)
def test_footage_that_cannot_work_is_explained(cwd, frames, message):
    write_video("clip.mp4", frames())
    with pytest.raises(InputError, match=message):
        renderkit.poses("clip.mp4", "runs/scan")
    assert not Path("runs").exists()


def test_the_incremental_mapper_takes_over_when_the_global_one_fails(cwd):
    save_frames("photos", render_frames(WALK[:8]))
    program = (
        "from pathlib import Path\n"
        "from renderkit.reconstruct.poses import database, footage, pipeline\n"
        "database.Database.map_globally = lambda *_, **__: []\n"
        "print(pipeline.make_capture(footage.find_footage(Path('photos')), Path('scan'), slice)['mapper'])"
    )
    Path("scan").mkdir()
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "incremental\n"
    assert len(assert_posed_like("scan", WALK)) == 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_leaves_no_process_and_no_capture(cwd, clip, stop):
    command = [sys.executable, "-m", "renderkit", "poses", clip, "-o", "scan"]
    with_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # which a background job ignores
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=with_sigint) as process:
        assert "choosing frames" in process.stderr.readline()
        worker = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        process.send_signal(stop)
        messages = process.stderr.read()
    while Path(f"/proc/{worker}/cwd").exists():
        time.sleep(0.05)
    assert not list(cwd.rglob("sparse"))
    if stop == signal.SIGINT:
        assert (process.returncode, messages.splitlines()[-1]) == (130, "renderkit: interrupted")
        assert not Path("scan").exists()


def test_a_real_video_is_placed_along_one_smooth_walk(shared, cwd):
    summary = renderkit.poses(shared / "data/videos/can.mp4", "scan", frames=60)
    assert summary["placed"] >= 0.95 * 60
    directions = np.array([image.viewmat[2, :3] for image in read_capture(Path("scan")).images])
    assert (directions[1:] * directions[:-1]).sum(1).min() > np.cos(np.radians(30))
