"""Fitting captures: what is learnt from each kind, and what the run's folder holds."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage import metrics
from torch.multiprocessing.reductions import StorageWeakRef

import renderkit
from renderkit import ops
from renderkit.io.splats import read_splats
from renderkit.train import capture_views, config
from renderkit.train.evaluate import Comparison
from renderkit.train.step import AdamBackend
from tests import captures
from tests.capture_files import look_at, write_colmap_text, write_transforms
from tests.captures import PINHOLE, SIZE, camera, photo_name, render_view, write_capture, write_photo

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

QUICK = {"steps": 400, "count": 1500}
HELD_OUT = (0, 8, 16)
# Right cameras reach about 32 dB, and cameras that are a pixel off about 28, as a test below shows.
GOOD = 30


def psnr(a, b):
    return metrics.peak_signal_noise_ratio(np.asarray(a, float), np.asarray(b, float), data_range=1)


def cameras_of(run):
    return json.loads(Path(run, "cameras.json").read_text())


def from_ply(run, through):
    splats = read_splats(Path(run, "splats.ply"))
    means, quats, scales, opacities, colors, rest = map(torch.tensor, splats.arrays().values())
    harmonics = torch.cat([(colors[:, None] - 0.5) / 0.28209479177, rest], 1)
    return ops.gaussians3d(means, quats, scales, opacities, harmonics, through, splats.degree).color.clamp(
        0, 1
    )


@pytest.mark.parametrize(("arc", "swing"), [(340, None), (96, 96), (192, 192), (4, 10)])
def test_photos_that_do_not_go_round_name_their_swing(cli, arc, swing):
    angles = np.radians(np.linspace(100, 100 + arc, captures.VIEWS))
    poses = np.stack([look_at((2.5 * np.cos(a), 2.5 * np.sin(a), 2.6)) for a in angles])
    write_capture(poses=poses, render_photo=lambda index, _: render_view(camera(poses[index])))
    assert "`renderkit fit` makes a run of this capture" in cli("render", "capture").err
    outcome = cli("fit", "capture", "--steps", 1, "--count", 100, "--holdout", 0)
    found = json.loads(Path("runs/capture/summary.json").read_text())["swing"]
    assert found == pytest.approx(swing, abs=5)  # up is estimated, and less well from a short arc
    assert re.findall(r"--swing (\d+)", outcome.out) == ([str(found)] if swing else [])


def test_from_photos_to_a_splat_file_in_the_captures_coordinates(cli, device):
    to_world = np.eye(4)
    to_world[:3, :3], to_world[:3, 3] = 7 * Rotation.from_rotvec([2, 0.5, -1]).as_matrix(), (30, -20, 5)
    write_capture(to_world=to_world)
    summary = cli(
        "fit", "capture", "-o", "run", "--steps", 400, "--count", "1.5k", "--device", device, "--json"
    ).json
    assert (summary["views"], summary["held_out"], summary["count"]) == (14, 3, 1500)
    assert summary["settings"]["loss"] == {"l2": 0, "l1": 0.8, "ssim": 0.2}
    assert summary["psnr"] > GOOD
    counts = [json.loads(line)["count"] for line in Path("run/log.jsonl").read_text().splitlines()]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 1500

    scores, listed = [], {one["name"]: one for one in cameras_of("run")["cameras"]}
    assert [name for name, one in listed.items() if one["held_out"]] == [*map(photo_name, HELD_OUT)]
    for index in HELD_OUT:
        photo, drawn = np.hsplit(np.asarray(Image.open(f"run/views/{index:03d}.compare.png")), 2)
        assert np.array_equal(photo, Image.open(f"capture/images/{photo_name(index)}"))
        options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
        scores.append(
            [psnr(photo / 255, drawn / 255), metrics.structural_similarity(photo, drawn, **options)]
        )
        assert psnr(from_ply("run", camera(listed[photo_name(index)]["viewmat"])), drawn / 255) > 50
    assert [summary["psnr"], summary["ssim"]] == pytest.approx(np.mean(scores, 0), abs=1e-3)

    # The scene stands upright about the ball, and its own camera sees that.
    to_subject = np.linalg.inv(to_world) @ cameras_of("run")["scene_to_capture"]
    assert to_subject[2, 1] / np.linalg.norm(to_subject[:3, 1]) > 0.999
    assert np.abs(to_subject[:3, 3]).max() < 0.01
    assert cli("render", "run", "--device", device).code == 0
    assert Path("out.png").read_bytes() == Path("run/render.png").read_bytes()
    assert cli("render", "run", "--orbit", 1, "--fps", 4, "-o", "turn/%d.png", "--outputs", "alpha").code == 0
    assert all(np.mean(Image.open(path)) > 220 for path in Path("turn").glob("*.png"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussians3d", "spheres", "points", "mvp"])
def test_each_type_beats_the_nearest_photo_with_no_points(device, kind):
    write_capture(write=write_transforms, points=False)
    photos = [render_view(camera(viewmat)) for viewmat in captures.viewmats()]
    trained = [photo for index, photo in enumerate(photos) if index not in HELD_OUT]
    floor = np.mean([max(psnr(photos[index], other) for other in trained) for index in HELD_OUT])
    count = 300 if kind == "mvp" else 1500
    result = renderkit.fit("capture", "run", type=kind, steps=300, count=count, device=device)
    assert result.summary["psnr"] > floor + 4
    assert result.summary["count"] == count
    assert torch.equal(renderkit.load("run", device=device).render().color, result.scene.render().color)


def distorted(terms):
    """By OpenCV's formula, inverted by iteration, from a picture that is wider and twice as fine."""
    (k1, k2, p1, p2), (fx, fy, cx, cy) = terms, PINHOLE
    u, v = np.meshgrid((np.arange(SIZE[0]) + 0.5 - cx) / fx, (np.arange(SIZE[1]) + 0.5 - cy) / fy)
    x, y = u, v
    for _ in range(50):
        r2 = x * x + y * y
        gain = 1 + k1 * r2 + k2 * r2 * r2
        x, y = (
            (u - 2 * p1 * x * y - p2 * (r2 + 2 * x * x)) / gain,
            (v - p1 * (r2 + 2 * y * y) - 2 * p2 * x * y) / gain,
        )

    def shoot(_, viewmat):
        wide = render_view(camera(viewmat, (140, 140, 100, 80), (200, 160))).transpose(2, 0, 1)
        return np.stack(
            [ndimage.map_coordinates(plane, [140 * y + 79.5, 140 * x + 99.5]) for plane in wide], 2
        )

    return shoot


def test_distortion_is_taken_out(device):
    terms = (0.6, -0.1, 0.02, -0.01)
    write_capture(
        "bent",
        intrinsics=("OPENCV", SIZE, PINHOLE + terms),
        render_photo=distorted(terms),
        write=write_colmap_text,
    )
    assert renderkit.fit("bent", "run", device=device, **QUICK).summary["psnr"] > GOOD
    (stated,) = (one for one in cameras_of("run")["cameras"] if one["name"] == "008.png")
    (fx, _, cx), (_, fy, cy), _ = stated["K"]
    straight = np.hsplit(np.asarray(Image.open("run/views/008.compare.png")), 2)[0] / 255
    assert psnr(straight, render_view(camera(stated["viewmat"], (fx, fy, cx, cy)))) > 40
    assert (
        psnr(np.asarray(Image.open("bent/images/008.png")) / 255, render_view(camera(stated["viewmat"]))) < 30
    )


def test_a_fisheye(device):
    write_capture(
        intrinsics=("OPENCV_FISHEYE", SIZE, (*PINHOLE, 0, 0, 0, 0)),
        render_photo=lambda _, viewmat: render_view(camera(viewmat, model="fisheye")),
        points=False,
    )
    assert renderkit.fit("capture", device=device, **QUICK).summary["psnr"] > GOOD - 2


def test_downscaled_photos_of_several_cameras_with_some_missing(device):
    def lens(index):
        return [(PINHOLE, SIZE), ((95, 95, 24, 36), (48, 72))][index % 2]

    write_capture(
        write=write_transforms, render_photo=lambda index, viewmat: render_view(camera(viewmat, *lens(index)))
    )
    document = json.loads(Path("capture/transforms.json").read_text())
    for index, frame in enumerate(document["frames"]):
        values = [4 * value for part in lens(index) for value in part]
        frame.update(zip(["fl_x", "fl_y", "cx", "cy", "w", "h"], values, strict=True))
    Path("capture/transforms.json").write_text(json.dumps(document))
    for index in (3, 12):
        Path("capture/images", photo_name(index)).unlink()
    with pytest.warns(UserWarning, match="2 of 17 photos are missing") as heard:
        summary = renderkit.fit("capture", device=device, **QUICK).summary
    assert len(heard) == 1
    assert (summary["views"], summary["held_out"]) == (13, 2)
    assert summary["psnr"] > GOOD - 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussians3d", "spheres", "points", "mvp"])
def test_alpha_is_learnt(device, kind):
    write_capture(alpha=True)
    count = 200 if kind == "mvp" else 1500
    result = renderkit.fit("capture", "run", type=kind, steps=400, count=count, device=device)
    assert result.summary["psnr"] > 26
    assert np.asarray(Image.open("run/render.png"))[0, 0].tolist() == [255] * 3
    viewmat = captures.viewmats()[8] @ cameras_of("run")["scene_to_capture"]
    viewmat[:3] /= np.linalg.norm(viewmat[0, :3])
    alpha = result.scene.render(camera=camera(viewmat)).alpha.detach().cpu()
    assert (
        np.abs(alpha.numpy() - render_view(camera(captures.viewmats()[8]), alpha=True)[..., 3]).mean() < 0.02
    )


def test_what_a_mask_hides_is_not_learnt(device):
    def shoot(index, viewmat):
        pixels, mask = render_view(camera(viewmat)), np.ones(SIZE[::-1])
        patch = slice(10, 30), slice(2 * index, 2 * index + 25)
        pixels[patch], mask[patch] = (1, 0, 1), 0
        write_photo(Path("capture/masks", photo_name(index)), mask * (index != 5))
        return pixels

    write_capture(render_photo=shoot)
    with pytest.warns(UserWarning, match="1 photo.* all black, such as 005.png"):
        assert renderkit.fit("capture", "run", device=device, **QUICK).summary["psnr"] > GOOD - 2
    assert psnr(from_ply("run", through := camera(captures.viewmats()[8])), render_view(through)) > GOOD - 2


@pytest.mark.slow
def test_poses_are_refined(device):
    true, draw = captures.viewmats(), np.random.RandomState(0)
    stated = true.copy()
    for index in range(len(true)):
        stated[index, :3] = Rotation.from_rotvec(draw.normal(0, 0.015, 3)).as_matrix() @ true[index, :3]
    write_capture(poses=stated)
    plain = renderkit.fit("capture", device=device, **QUICK).summary["psnr"]
    refined = renderkit.fit("capture", "run", refine="poses", device=device, **QUICK).summary["psnr"]
    assert plain < GOOD and refined > plain + 2

    def pixels_off(viewmats):
        points = np.c_[captures.true_gaussians(floor=False)[0], np.ones(500)].T
        found, wanted = (seen[:, :2] / seen[:, 2:3] for seen in (viewmats @ points, true @ points))
        return PINHOLE[0] * np.linalg.norm(found - wanted, axis=1).mean()

    listed = sorted(cameras_of("run")["cameras"], key=lambda one: one["name"])
    assert pixels_off(np.array([one["viewmat"] for one in listed])) < pixels_off(stated) / 3


@pytest.mark.slow
def test_exposure_is_refined(device):
    gains = np.exp(np.random.RandomState(0).uniform(-0.25, 0.05, captures.VIEWS))
    trained = [index for index in range(captures.VIEWS) if index not in HELD_OUT]
    usual = np.exp(np.log(gains[trained]).mean())
    write_capture(render_photo=lambda index, viewmat: gains[index] * render_view(camera(viewmat)))
    plain = renderkit.fit("capture", device=device, **QUICK).summary["psnr"]
    refined = renderkit.fit("capture", "run", refine=["exposure"], device=device, **QUICK).summary["psnr"]
    assert refined > plain + 2
    listed = cameras_of("run")["cameras"]
    greys = [np.mean(one["gain"]) * usual / 2 + np.mean(one["offset"]) for one in listed]
    assert greys == pytest.approx(gains / 2, abs=0.02)


def test_map_coordinates_lose_nothing(device):
    to_world = np.eye(4)
    to_world[:3, 3] = 665_171, 5_648_340, 233
    write_capture(to_world=to_world)
    with pytest.warns(UserWarning, match="splats.ply: the capture lies too far from its origin"):
        assert renderkit.fit("capture", "run", device=device, **QUICK).summary["psnr"] > GOOD
    viewmat = captures.viewmats()[8]
    viewmat[:3, 3] += viewmat[:3, :3] @ (cameras_of("run")["splats_origin"] - to_world[:3, 3])
    drawn = np.hsplit(np.asarray(Image.open("run/views/008.compare.png")), 2)[1]
    assert psnr(from_ply("run", camera(viewmat)), drawn / 255) > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "poses",
    [
        [look_at((x, -4, 1), (x, 0, 1)) for x in np.linspace(-1, 1, 17)],
        [look_at((0, 0, 1), (np.cos(a), np.sin(a), 0)) for a in np.linspace(0, 6, 17)],
        [look_at((x, x * x, 4), (x, x * x, 0), (0, 1, 0)) for x in np.linspace(-1, 1, 17)],
        [np.eye(4)] * 17,
    ],
    ids=["side by side", "from one spot", "from above", "all the same"],
)
@pytest.mark.parametrize("points", [False, True])
def test_cameras_that_do_not_circle_a_subject(poses, points):
    write_capture(
        poses=np.array(poses), render_photo=lambda index, _: render_view(camera(poses[index])), points=points
    )
    summary = renderkit.fit("capture", "run", steps=150, count=1000, device="cpu").summary
    assert summary["psnr"] > 20
    assert renderkit.load("run").render().alpha.mean() > 0.2


@pytest.mark.parametrize("reach", [0.1, 1.0])
def test_the_depth_of_parallel_cameras_comes_from_their_parallax(reach):
    poses = np.array([look_at((x, 0, 4), (x, 0, 0), (0, 1, 0)) for x in np.linspace(-reach, reach, 17)])
    write_capture(poses=poses, render_photo=lambda index, _: render_view(camera(poses[index])), points=False)
    renderkit.fit("capture", "run", steps=1, count=100)
    assert np.linalg.norm(np.array(cameras_of("run")["scene_to_capture"])[:3, 0]) == pytest.approx(
        4.7, rel=0.3
    )


@pytest.mark.parametrize("count", [1, 2, 100, 257])
@pytest.mark.parametrize("points", [False, True])
def test_the_count_is_a_hard_cap(device, count, points):
    write_capture(points=points)
    renderkit.fit("capture", "run", steps=12, count=count, max_side=20, device=device)
    counts = [json.loads(line)["count"] for line in Path("run/log.jsonl").read_text().splitlines()]
    assert max(counts) == counts[-1] == read_splats(Path("run/splats.ply")).count == count


@pytest.mark.parametrize("degree", [0, 1, 2, 3])
def test_the_ply_has_the_degree_asked_for(device, degree):
    write_capture()
    renderkit.fit("capture", "run", steps=40, count=600, sh_degree=degree, device=device)
    splats = read_splats(Path("run/splats.ply"))
    assert splats.degree == degree and splats.harmonics.any(0).all()


@pytest.mark.parametrize("refine", [None, "exposure"])
def test_the_steps_memory_is_free_before_scoring(device, monkeypatch, refine):
    write_capture()
    buffers, freed, psnr = [], [], Comparison.psnr

    def sync_to_scene(self):
        buffers.extend(
            StorageWeakRef(one.untyped_storage()) for one in (self.optimizer.state, self.optimizer.grad)
        )

    def score(self):
        freed.extend(buffer.expired() for buffer in buffers)
        return psnr(self)

    monkeypatch.setattr(AdamBackend, "sync_to_scene", sync_to_scene)
    monkeypatch.setattr(Comparison, "psnr", score)
    renderkit.fit("capture", steps=5, count=100, refine=refine, device=device)
    assert freed and all(freed)


def test_which_photos_are_held_out(cli):
    names = [f"images/{photo_name(index)}" for index in range(captures.VIEWS)]
    write_capture(
        write=lambda *files: write_transforms(*files, train_filenames=names[:9], test_filenames=names[15:])
    )
    for options, want in [((), (9, 2)), (("--holdout", 4), (12, 5)), (("--holdout", 0), (17, 0))]:
        outcome = cli("fit", "capture", "--steps", 2, "--max-side", 32, "--overwrite", *options)
        summary = json.loads(Path("runs/capture/summary.json").read_text())
        assert (summary["views"], summary["held_out"], summary["size"]) == (*want, [32, 24])
        assert ("held-out" if want[1] else "on training photos") in outcome.out
        assert len(list(Path("runs/capture/views").iterdir())) == (want[1] or 3)


def test_a_scene_may_name_a_capture_and_time_or_psnr_may_end_the_fit(scene_file):
    write_capture()
    scene = scene_file("objects: {a: {type: spheres, gamma: 0.05}}\nfit: {target: capture, time: 0.3}")
    summary = renderkit.fit(scene).summary
    assert (summary["stopped"], summary["settings"]["objects"]["a"]["gamma"]) == ("time", 0.05)
    summary = renderkit.fit("capture", psnr=25, **QUICK).summary
    assert summary["stopped"] == "psnr" and summary["fit_psnr"] >= 25 and summary["steps"] < 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("capture --type gaussians2d", "is fitted with one of gaussians3d, mvp, points, spheres"),
        ("capture --mask capture/images/000.png", "a capture's masks go in its folder `masks`"),
        ("capture --holdout 1", "would hold out every photo"),
        ("capture --refine lens", "poses"),
        ("capture --sh-degree 4", "--sh-degree"),
        ("capture --set camera.fov=30", "brings its own cameras"),
        ("capture --set objects.capture.up=z", "is chosen by the fit"),
        ("capture --set image.size=8x8", "comes from the photos"),
        ("capture/images", "lies in one; name that, as in capture"),
        ("capture --type points --sh-degree 1", "the type points has none"),
        ("capture/sparse/0 -o capture", "capture: holds a capture"),
        ("capture/images/000.png --max-side 8", "--max-side: fit.max_side: is for a capture"),
    ],
)
def test_a_wrong_option_is_explained(cli, arguments, message):
    write_capture()
    outcome = cli("fit", *arguments.split())
    assert outcome.code == 2 and message in outcome.err
    assert not Path("runs").exists()


def test_a_run_is_named_after_the_capture_and_a_scene_may_lie_in_it(cli, scene_file):
    write_capture("scan")
    assert cli("fit", "scan/sparse/0", "--steps", 1).code == 0
    assert Path("runs/scan/splats.ply").exists()
    scene_file("objects: {a: {type: points}}\nfit: {target: ., steps: 1}", "scan/scene.yaml")
    for target in ("scan", "scan/scene.yaml"):
        assert renderkit.fit(target).summary["settings"]["objects"]["a"]["type"] == "points"


def test_a_timelapse_replaces_no_image_unasked(cli):
    write_capture()
    Path("mine.gif").write_text("mine")
    flags = ["fit", "--timelapse-file", "mine.gif", "capture", "--steps", 3]
    assert cli(*flags).code == 2 and Path("mine.gif").read_text() == "mine"
    assert cli(*flags, "--overwrite").code == 0 and Image.open("mine.gif").n_frames > 1


def test_a_damaged_photo_is_named_and_costs_no_run(cli):
    write_capture()
    assert cli("fit", "capture", "--steps", 2).code == 0
    Path("capture/images/004.png").write_bytes(Path("capture/images/004.png").read_bytes()[:200])
    outcome = cli("fit", "capture", "--overwrite")
    assert outcome.code == 2 and "004.png" in outcome.err
    assert Path("runs/capture/splats.ply").exists()


def test_the_defaults_grow_with_the_capture():
    small, large = (
        config.capture_count(pixels, 0.2, "gaussians3d", "cuda", 80e9)
        for pixels in (44 * 473 * 266, 300 * 2e6)
    )
    assert 1e5 < small < 3e5 and 2e6 < large <= 4e6
    assert config.capture_count(300 * 2e6, 0.02, "gaussians3d", "cuda", 80e9) < large / 3
    assert config.capture_count(300 * 2e6, 0.2, "gaussians3d", "cuda", 4e9) < 1e6
    assert config.capture_steps(44, None, "cuda", 1) < 8000
    assert config.capture_steps(300, None, "cuda", 1) == 30_000
    assert config.capture_steps(300, None, "cuda", 2) == 15_000


def test_photos_past_the_gpus_memory_are_streamed(device, monkeypatch):
    if device == "cpu":
        pytest.skip("the CPU has them all at hand")
    monkeypatch.setattr(
        capture_views, "DEVICE_FRACTION", 3.5 * 3 * np.prod(SIZE) / torch.cuda.mem_get_info()[0]
    )
    write_capture()
    kept = capture_views.load_views(
        renderkit.io.captures.read_capture(Path("capture")).images, 64, torch.device("cuda", 0)
    )
    assert 0 < sum(view.image.is_cuda for view in kept) < 8
    assert renderkit.fit("capture", device=device, **QUICK).summary["psnr"] > GOOD


@pytest.mark.slow
@pytest.mark.parametrize(("name", "floor"), [("bottle", 20.26), ("fox", 16.81)])
def test_real_captures_beat_the_nearest_photo(shared, device, name, floor):
    with warnings.catch_warnings(action="ignore"):
        result = renderkit.fit(
            shared / "data/captures" / name, steps=250, count=8000, max_side=160, device=device
        )
    assert (result.summary["held_out"], result.summary["psnr"] > floor + 4) == (7, True)
