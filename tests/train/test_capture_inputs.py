"""Fitting captures with unusual lenses, colours and masks, and the warnings of what a fit leaves out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.errors import InputError
from renderkit.train import Dataset
from tests import captures
from tests.capture_files import DISPLAY_P3, look_at, write_colmap_text, write_exr, write_transforms
from tests.captures import PINHOLE, SIZE, VIEWS, camera, photo_name, render_view, write_capture, write_photo
from tests.io.test_captures import edit_transforms
from tests.train.test_captures import GOOD, QUICK, cameras_of, from_ply, psnr

pytestmark = pytest.mark.usefixtures("cwd", "one_thread")

STORED = Path(__file__).parents[1] / "stored/version1"
BRIEF = {"steps": 1, "count": 1500}


def halves(path):
    return np.hsplit(np.asarray(Image.open(path)) / 255, 2)


def room(viewmat, rays):
    """The colours along a camera's unit rays, inside a patterned sphere of radius 3."""
    centre, rays = np.linalg.inv(viewmat)[:3, 3], rays @ viewmat[:3, :3]
    along = rays @ centre
    hits = centre + rays * (np.sqrt(along**2 - centre @ centre + 9) - along)[..., None]
    return 0.5 + 0.2 * np.sin(1.5 * hits + [0, 1, 2]) + 0.2 * np.sin(hits[..., [1, 2, 0]])


def ground_and_sky(viewmat, rays):
    centre, rays = np.linalg.inv(viewmat)[:3, 3], rays @ viewmat[:3, :3]
    hits = centre - rays * (centre[2] + 1) / rays[..., 2:]
    return 0.5 + 0.4 * np.sin(np.where(rays[..., 2:] < -0.1, 2 * hits, 9 * rays))


def write_views(model, size, params, rays, scene=room, count=9, write=write_transforms):
    angles = 2 * np.pi * np.arange(count) / count
    poses = [
        look_at((np.cos(a), np.sin(a), 0.2 * np.sin(3 * a)), (0, 0, 0.2 * np.sin(3 * a))) for a in angles
    ]
    for index, viewmat in enumerate(poses):
        write_photo(Path("capture/images", photo_name(index)), scene(viewmat, rays))
    write(Path("capture"), [*map(photo_name, range(count))], poses, model, size, params)


def panorama_rays():
    longitude, latitude = np.meshgrid(*((np.arange(n) + 0.5 - n / 2) * np.pi / 48 for n in (96, 48)))
    return np.dstack(
        [np.cos(latitude) * np.sin(longitude), np.sin(latitude), np.cos(latitude) * np.cos(longitude)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_transforms, write_colmap_text])
def test_panoramas_train_as_cube_faces_and_are_held_out_whole(device, write):
    write_views("EQUIRECTANGULAR", (96, 48), (96, 48), panorama_rays(), write=write)
    summary = renderkit.fit("capture", "run", device=device, **QUICK).summary
    assert (summary["views"], summary["held_out"], summary["swing"]) == (42, 12, None)
    assert summary["psnr"] > 25
    held_out = [one for one in cameras_of("run")["cameras"] if one["held_out"]]
    assert {Path(one["name"]).name for one in held_out} == {"000.png", "008.png"}
    for one in held_out:
        side = one["size"][0]
        rays = np.dstack([*np.meshgrid(*[np.arange(side) + 0.5] * 2), np.ones((side, side))])
        rays = rays @ np.linalg.inv(one["K"]).T
        want = room(np.array(one["viewmat"]), rays / np.linalg.norm(rays, axis=2, keepdims=True))
        assert psnr(halves(f"run/views/{Path(one['name']).stem}.{one['face']}.compare.png")[0], want) > 45


def test_sfm_points_are_in_the_cameras_coordinates(device):
    data = Dataset.from_capture(write_capture(), device=device)
    positions, colors = data.sfm_points()
    means, *_, true_colors = (array.numpy()[::3] for array in captures.true_gaussians())
    near, to_capture = np.abs(means).max(1) < 4, data.scene_to_capture
    assert positions.device == colors.device == data.train[0].image.device
    assert np.allclose(
        positions.cpu().numpy() @ to_capture[:3, :3].T + to_capture[:3, 3], means[near], atol=1e-4
    )
    assert np.allclose(colors.cpu().numpy(), true_colors[near].clip(0, 1), atol=1 / 255)
    with pytest.raises(InputError, match="has no SfM points"):
        Dataset.from_capture(write_capture("bare", points=False), device=device).sfm_points()


def test_a_panoramas_sky_does_not_set_the_scale():
    write_views("EQUIRECTANGULAR", (96, 48), (96, 48), panorama_rays(), ground_and_sky)
    renderkit.fit("capture", "run", **BRIEF)
    assert 0.5 < np.linalg.norm(np.array(cameras_of("run")["scene_to_capture"])[:3, 0]) < 5


def test_the_ring_of_a_fisheye_that_cannot_be_rendered_is_left_out(device):
    focal = 24 / np.radians(105)
    x, y = np.meshgrid(*[(np.arange(48) + 0.5 - 24) / focal] * 2)
    angle = np.hypot(x, y)
    rays = np.dstack([x * np.sin(angle) / angle, y * np.sin(angle) / angle, np.cos(angle)])
    write_views("SIMPLE_FISHEYE", (48, 48), (focal, 24, 24), rays, count=17, write=write_colmap_text)
    percent = round(100 * (angle > np.radians(85)).mean())
    with pytest.warns(UserWarning, match=f"{percent}% of the pixels of 17 photo.* over 85°"):
        assert renderkit.fit("capture", device=device, **QUICK).summary["psnr"] > 25


@pytest.mark.slow
@pytest.mark.parametrize("points", [False, True])
def test_an_off_axis_crop_has_its_subject_at_the_origin_and_in_render_png(points):
    intrinsics, aside = (280, 280, 32 + 140, 24), np.eye(4)
    aside[:3:2, :3:2] = np.array([[2, -1], [1, 2]]) / 5**0.5
    poses = np.stack([aside @ look_at(4 * np.linalg.inv(viewmat)[:3, 3]) for viewmat in captures.viewmats()])

    def shoot(index, _):
        return render_view(camera(poses[index], intrinsics), alpha=True)

    write_capture(
        intrinsics=("PINHOLE", SIZE, intrinsics), poses=poses, render_photo=shoot, alpha=True, points=points
    )
    scene = renderkit.fit("capture", "run", steps=150, count=1000).scene
    assert np.abs(np.array(cameras_of("run")["scene_to_capture"])[:3, 3]).max() < 0.01
    alpha = scene.render().alpha
    assert alpha[20:28, 28:36].mean() > 0.8 and alpha[:, :8].mean() < 0.2


def test_linear_photos_keep_their_range_and_the_run_states_the_curve(cli):
    write_capture()
    for index, viewmat in enumerate(captures.viewmats()):
        Path("capture/images", photo_name(index)).unlink()
        write_exr(Path(f"capture/images/{index:03d}.exr"), 20 * render_view(camera(viewmat)).clip(0) ** 2.2)
    outcome = cli("fit", "capture", "-o", "run", "--steps", 400, "--count", 1500)
    curve = json.loads(Path("run/summary.json").read_text())["tone_curve"]
    assert "tone-mapped" in outcome.out
    through = camera(captures.viewmats()[8])
    y = ((from_ply("run", through).numpy() + 0.055) / 1.055) ** 2.4
    linear = 2 * y / (1 - y + np.sqrt((1 - y) ** 2 + 4 * y / curve["white"] ** 2)) / curve["exposure"]
    assert psnr((linear / 20) ** (1 / 2.2), render_view(through)) > GOOD - 2


def test_wide_gamut_photos_train_in_srgb_and_clipping_is_counted():
    write_capture()
    pixels = np.full((48, 64, 3), (200, 100, 80), np.uint8)
    pixels[36:] = 0, 255, 0
    for path in Path("capture/images").iterdir():
        Image.fromarray(pixels).save(path, icc_profile=DISPLAY_P3)
    with pytest.warns(UserWarning, match="25% of the pixels of 17 photo.* gamut of sRGB"):
        renderkit.fit("capture", "run", **BRIEF)
    assert 255 * halves("run/views/000.compare.png")[0][0, 0] == pytest.approx([215, 93, 73], abs=1.5)


@pytest.mark.parametrize("refine", [None, "exposure"])
def test_the_held_out_photos_have_no_say_in_when_psnr_stops_the_fit(refine):
    write_capture()
    plain = renderkit.fit("capture", psnr=26, refine=refine, device="cpu", **QUICK).summary
    for index in (0, 8, 16):
        write_photo(Path("capture/images", photo_name(index)), np.zeros((48, 64, 3)))
    spoilt = renderkit.fit("capture", psnr=26, refine=refine, device="cpu", **QUICK).summary
    assert (spoilt["stopped"], spoilt["steps"], spoilt["fit_psnr"]) == (
        "psnr",
        plain["steps"],
        plain["fit_psnr"],
    )
    assert spoilt["fit_psnr"] >= 26 and spoilt["psnr"] < 15


def test_the_command_prints_the_held_out_score(cli):
    write_capture()
    outcome = cli("fit", "capture", "-o", "run", "--steps", 50)
    summary = json.loads(Path("run/summary.json").read_text())
    assert f"{summary['psnr']:.2f} dB, SSIM {summary['ssim']:.4f} on 3 held-out" in outcome.out


def test_spheres_render_a_background_whose_points_lie_past_their_far_plane(device):
    directions = np.random.RandomState(0).normal(size=(1000, 3))
    sky = 100 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    points = np.vstack([captures.true_gaussians(floor=False)[0], sky])
    write_capture(
        write=lambda *files: write_colmap_text(*files, points),
        render_photo=lambda *_: np.full((*SIZE[::-1], 3), 0.5),
        points=False,
    )
    result = renderkit.fit("capture", type="spheres", steps=20, count=1500, device=device)
    assert result.scene.render().alpha.min() > 0.99


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("outlier", [[1e6, 0, 0], [1e200, 0, 0], [1.7e308, -1.7e308, 1.7e308]])
def test_points_that_are_left_out_are_counted(outlier):
    points = np.vstack([captures.true_gaussians(floor=False)[0], [outlier]])
    write_capture(write=lambda *files: write_colmap_text(*files, points), points=False)
    with (
        pytest.warns(UserWarning, match="1 of its 501 points lie over 1,000 times"),
        pytest.warns(UserWarning, match="450 of its 501 points are more than --count 100"),
    ):
        renderkit.fit("capture", steps=1, count=100)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_subject_beyond_float32_is_refused_with_no_numpy_warning(cli):
    points = 1e90 * captures.true_gaussians(floor=False)[0].double().numpy()
    write_capture(write=lambda *files: write_colmap_text(*files, points), points=False)
    done = cli("fit", "capture", "--steps", 1, "--count", 8)
    assert done.code == 2 and "a NaN or an infinity" in done.err


def test_an_unused_split_and_shrinking_are_counted(monkeypatch):
    names = [f"images/{photo_name(index)}" for index in range(VIEWS)]
    write_capture(
        write=lambda *files: write_transforms(*files, train_filenames=names[:9], test_filenames=names[15:])
    )
    monkeypatch.setattr("renderkit.train.capture.DEFAULT_MAX_SIDE", {"cpu": 32, "cuda": 32})
    with (
        pytest.warns(UserWarning, match=r"the 6 photo\(s\) of its `val` split"),
        pytest.warns(UserWarning, match=r"downscaled 11 photo\(s\) of up to 64x48"),
    ):
        renderkit.fit("capture", **BRIEF)


def test_a_distortion_that_crops_or_folds_is_counted():
    write_capture(write=write_transforms, intrinsics=("OPENCV", SIZE, (*PINHOLE, 0, 0, 0, 0)))
    with edit_transforms(Path("capture")) as top:
        top["frames"][1]["k1"], top["frames"][2]["k1"] = -1e5, 0.8
    with (
        pytest.warns(UserWarning, match=r"skipped 1 view.*001\.png.*folds over"),
        pytest.warns(UserWarning, match=r"pixels of 1 photo.* outside the undistorted image.*002\.png"),
    ):
        assert renderkit.fit("capture", **BRIEF).summary["views"] == 13


def test_no_file_of_a_run_holds_a_path_from_the_poses_file(cli, cwd):
    write_capture(write=write_transforms)
    with edit_transforms(Path("capture")) as top:
        for frame in top["frames"]:
            frame["file_path"] = str(cwd / "capture" / frame["file_path"])
    assert cli("fit", "capture", "-o", "run", "--steps", 1).code == 0
    assert cameras_of("run")["cameras"][0]["name"] == "000.png"
    assert not [path for path in Path("run").rglob("*.*") if cwd.name.encode() in path.read_bytes()]


def add_white_masks(folder):
    for photo in [*folder.rglob("*.png"), *folder.rglob("*.jpg")]:
        Image.new("L", Image.open(photo).size, 255).save(f"{photo}.mask.png")


def test_a_stored_run_resumes_though_its_masks_were_not_found_when_it_began():
    shutil.copytree(STORED / "capture_run", "run")
    add_white_masks(shutil.copytree(STORED / "capture", Path("capture")))
    for _ in range(2):
        summary = renderkit.fit("capture", "run", resume=True).summary
        assert summary["steps"] == 300 and summary["psnr"] > 22.7


def test_any_other_run_refuses_new_masks():
    renderkit.fit(write_capture(), "run", **BRIEF)
    add_white_masks(Path("capture"))
    with pytest.raises(InputError, match="another target, mask"):
        renderkit.fit("capture", "run", resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "steps", "floor"),
    [
        ("realityscan_masks/in_images", 400, 26.5),
        ("realityscan_masks/in_masks", 400, 26.5),
        ("fisheye_past_180/200", 600, 25),
        ("linear_exr_photos", 400, 25),
        ("windows_nan_camera", 400, 28),
    ],
)
def test_shared_cases(shared, device, case, steps, floor):
    path = shared / "data/cases/captures" / case
    # Two photos are held out, and in about one fit of 14 a smear before one of them costs 3 dB.
    fits = (renderkit.fit(path, steps=steps, count=2000, seed=seed, device=device) for seed in range(3))
    assert np.median([fit.summary["psnr"] for fit in fits]) > floor
