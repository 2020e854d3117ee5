"""A capture's depth and normal maps: reading them, telling what they hold, and training on them."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import renderkit
from renderkit.geometry.camera_rays import unproject
from renderkit.train import Dataset, DepthLoss, Trainer, initialize
from tests import shapes
from tests.capture_files import write_exr, write_transforms

VIEWS = 20
pytestmark = pytest.mark.filterwarnings("error")


def truth(index, size=shapes.SIZE):
    """A view's depth in the capture's unit, and its normals in the camera's axes."""
    viewmat = shapes.viewmats(VIEWS)[index]
    hits = shapes.trace(viewmat, size)
    return hits.depth, hits.normals @ viewmat[:3, :3].T


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    elif path.suffix == ".exr":
        write_exr(path, np.atleast_3d(values))
    else:
        Image.fromarray(values).save(path)


def write_maps(pattern, encode, size=shapes.SIZE, views=range(VIEWS)):
    """Writes `encode(depth, normals, index)` for each view, under the pattern with its photo's stem."""
    for index in views:
        save(Path("scan", pattern.format(f"{index:03d}")), encode(*truth(index, size), index))


def millimetres(depth, *_):
    return np.rint(1000 * depth).astype(np.uint16)


def normalized(values, known, peak):
    """As a monocular estimator writes it: stretched over the whole range, for each view by itself."""
    low, high = values[known].min(), values[known].max()
    return np.where(known, 1 + (values - low) / (high - low) * (peak - 2), 0)


def disparity(depth, *_):
    return normalized(1 / depth.clip(min=1e-3), depth > 0, 65535).astype(np.uint16)


def affine(depth, *_):
    return normalized(depth, depth > 0, 100).astype(np.float32) / 100


def normal_colors(signs):
    return lambda depth, normals, _: np.rint((normals * signs + 1) * 127.5 * (depth > 0)[..., None]).astype(
        np.uint8
    )


def load(**options):
    return Dataset.from_capture("scan", holdout=0, **options)


def depth_error(data, index=3):
    """The median relative error of a view's depth target, over the pixels that are known."""
    got, want = (
        data.train[index].targets["depth"].cpu().numpy() * data.capture.to_capture.scale,
        truth(index)[0],
    )
    known = (got > 0) & (want > 0)
    assert known.sum() > 0.9 * (want > 0).sum()
    return np.median(np.abs(got[known] / want[known] - 1))


def normal_error(data, index=3):
    got, want = data.train[index].targets["normal"].cpu().numpy(), truth(index)[1]
    assert (got.any(2) == want.any(2)).mean() > 0.97
    return np.abs(got - want).mean()


@pytest.fixture
def scan(cwd):
    return shapes.write_capture("scan", views=VIEWS)


@pytest.fixture
def scan_without_points(cwd):
    return shapes.write_capture("scan", views=VIEWS, points=0, write=write_transforms)


@pytest.mark.parametrize(
    ("pattern", "encode"),
    [
        ("depths/{}.png", millimetres),
        ("Depth/{}.PNG", millimetres),
        ("depths_2/{}_depth.png", millimetres),
        ("depths/{}.png.npy", lambda depth, *_: np.where(depth > 0, depth, np.nan)[None]),
        ("depth/{}.npy", lambda depth, *_: millimetres(depth)[..., None]),
        ("depths/{}.exr", lambda depth, *_: np.where(depth > 0, depth, 1e10)),
        ("depths/{}.exr", lambda depth, *_: np.dstack([depth] * 3)),
    ],
)
def test_metric_depth_is_read_exactly_from_any_of_its_forms(scan, pattern, encode):
    write_maps(pattern, encode)
    data = load()
    assert data.capture.depth_kind == "metric" and depth_error(data) < 2e-4
    assert np.array_equal(data.train[3].targets["depth"].cpu() > 0, truth(3)[0] > 0)


@pytest.mark.parametrize("fixture", ["scan", "scan_without_points"])
@pytest.mark.parametrize(("unit", "tolerance"), [(1000, 1e-3), (5000, 0.01), (37, 0.01)])
def test_the_scale_of_a_small_noisy_metric_map_is_found(request, fixture, unit, tolerance):
    request.getfixturevalue(fixture)
    rng = np.random.RandomState(0)
    write_maps("depths/{}.npy", lambda depth, *_: unit * depth * rng.normal(1, 1e-3, depth.shape), (80, 60))
    data = load()
    assert data.capture.depth_kind == "metric" and depth_error(data) < tolerance


@pytest.mark.parametrize("fixture", ["scan", "scan_without_points"])
@pytest.mark.parametrize(
    ("pattern", "encode", "kind"),
    [
        ("depths/{}.png", disparity, "inverse"),
        (
            "depths/{}.png",
            lambda depth, *_: np.dstack([disparity(depth) >> 8] * 3).astype(np.uint8),
            "inverse",
        ),
        ("depths/{}.npy", affine, "relative"),
        ("depths/{}.npy", lambda depth, _, index: depth * (1 + 0.15 * np.sin(index * 2.0)), "relative"),
    ],
)
def test_an_estimators_depth_is_told_from_a_sensors(request, fixture, pattern, encode, kind):
    request.getfixturevalue(fixture)
    write_maps(pattern, encode)
    assert load().train[0].depth_kind == load(depth_kind=kind).train[0].depth_kind == kind
    with pytest.warns(UserWarning, match="are not metric depth") if kind == "inverse" else nullcontext():
        assert load(depth_kind="metric").train[0].depth_kind == "metric"


def euclidean(depth):
    x, y = np.meshgrid(*((np.arange(side) + 0.5 - side / 2) / shapes.FOCAL for side in shapes.SIZE))
    return depth * np.sqrt(1 + x**2 + y**2)


@pytest.mark.parametrize("fixture", ["scan", "scan_without_points"])
@pytest.mark.parametrize("given", [None, "metric"])
def test_metric_distances_along_the_ray_become_camera_z(request, fixture, given, device):
    request.getfixturevalue(fixture)
    write_maps("depths/{}.png", lambda depth, *_: millimetres(euclidean(depth)))
    data = Dataset.from_capture("scan", holdout=8, depth_kind=given, device=device)
    assert data.capture.depth_kind == "metric"
    for view, index in ((data.train[2], 3), (data.test[1], 8)):
        got = view.targets["depth"].cpu().numpy() * data.capture.to_capture.scale
        assert np.abs(got - truth(index)[0]).max() < 1e-3


@pytest.mark.parametrize("fixture", ["scan", "scan_without_points"])
@pytest.mark.parametrize(("pattern", "encode"), [("depths/{}.npy", affine), ("depths/{}.png", disparity)])
def test_distances_along_the_ray_with_an_unknown_shift_are_not_used(request, fixture, pattern, encode):
    request.getfixturevalue(fixture)
    write_maps(pattern, lambda depth, *_: encode(euclidean(depth)))
    with pytest.warns(UserWarning, match="hold distances along the ray .* so they are not used"):
        assert load().capture.depth_kind is None


MISMATCHES = {
    "are upside down": lambda index: [array[::-1] for array in truth(index)],
    "are mirrored": lambda index: [array[:, ::-1] for array in truth(index)],
    "are each of the next photo": lambda index: truth((index + 1) % VIEWS),
    "are each of the photo before": lambda index: truth((index - 1) % VIEWS),
}


@pytest.mark.parametrize("fixture", ["scan", "scan_without_points"])
@pytest.mark.parametrize("encode", [millimetres, disparity])
@pytest.mark.parametrize("problem", MISMATCHES)
def test_depth_maps_that_are_flipped_or_misnumbered_are_not_used(request, fixture, encode, problem):
    request.getfixturevalue(fixture)
    write_maps("depths/{}.png", lambda _, __, index: encode(*MISMATCHES[problem](index)))
    with pytest.warns(UserWarning, match=f"its depth maps {problem}, so they are not used"):
        data = load()
    assert not any(view.targets for view in data.train) and data.capture.depth_kind is None


@pytest.mark.parametrize("problem", MISMATCHES)
def test_normal_maps_that_are_flipped_or_misnumbered_are_not_used(scan, problem):
    write_maps("normals/{}.npy", lambda _, __, index: MISMATCHES[problem](index)[1])
    with pytest.warns(UserWarning, match=f"its normal maps {problem}, so they are not used"):
        assert not any(view.targets for view in load().train)


@pytest.mark.parametrize("spread", [0, 1])
def test_depth_maps_that_tell_nothing_are_used_only_on_request(scan, spread):
    write_maps(
        "depths/{}.npy", lambda depth, _, seed: 1 + spread * np.random.RandomState(seed).rand(*depth.shape)
    )
    with pytest.warns(UserWarning, match="do not follow the photos' depth"):
        assert "depth" not in load().train[0].targets
    with pytest.warns(UserWarning, match="do not follow the photos' depth"):
        assert "depth" in load(depth_kind="relative").train[0].targets
    assert "depth" not in load(priors=False).train[0].targets


def test_stated_values_of_the_wrong_type_leave_the_capture_readable(scan_without_points):
    write_maps("depths/{}.png", millimetres)
    meta = json.loads(Path("scan/transforms.json").read_text()) | {"integer_depth_scale": "mm"}
    for index, frame in enumerate(meta["frames"]):
        frame["depth_path"] = f"depths/{index:03d}.png" if index else [7]
    Path("scan/transforms.json").write_text(json.dumps(meta))
    with pytest.warns(UserWarning, match=r"1 depth map\(s\) are missing"):
        assert depth_error(load()) < 2e-4


def test_maps_that_stay_on_the_host_train_alike_and_a_view_takes_new_targets(scan, device, monkeypatch):
    write_maps("depths/{}.png", millimetres)
    write_maps("normals/{}.png", normal_colors((1, 1, 1)))
    options, means = {"steps": 20, "count": 3000, "device": device, "deterministic": True}, []
    for fraction in (0.5, 0):
        monkeypatch.setattr("renderkit.train.priors.DEVICE_FRACTION", fraction)
        means.append(renderkit.fit("scan", **options).scene.objects["capture"].means)
    assert torch.equal(*means)
    data = load(device=device)
    data.train[0].targets["own"] = torch.ones(1)
    assert set(data.train[0].targets) == {"depth", "normal", "own"}


def test_a_term_of_weight_zero_replaces_the_default(scan):
    write_maps("depths/{}.png", millimetres)
    data, means = load(device="cpu"), []
    for options in (
        {"losses": {"l1": 1, DepthLoss(): 0}},
        {"losses": "l1", "depth_weight": 0},
        {"losses": "l1"},
    ):
        scene = initialize(data, count=3000, steps=5)
        Trainer(scene, data, steps=5, **options).run()
        means.append(scene.objects["capture"].means)
    assert torch.equal(means[0], means[1]) and not torch.equal(means[0], means[2])


def test_a_run_says_which_maps_it_used_and_may_go_on_without_them(scan, cli):
    write_maps("depths/{}.png", disparity)
    renderkit.fit(
        "scan", "run", steps=30, count=3000, geometry=True, callbacks=[lambda trainer, _: trainer.stop()]
    )
    shutil.copytree("run", "other")
    assert "using 17 inverse depth map(s)" in cli("fit", "scan", "-o", "other", "--resume").out
    assert (
        "priors"
        not in cli("fit", "scan", "-o", "run", "--resume", "--set", "fit.depth_weight=0", "--json").json
    )
    settings = renderkit.fit("scan", init="run", steps=1).summary["settings"]
    assert settings["geometry"] and settings["depth_weight"] == 0


@pytest.mark.parametrize(
    ("key", "unit_key"), [("depth_file_path", None), ("depth_path", "integer_depth_scale")]
)
def test_listed_maps_are_read_and_a_missing_one_is_counted(scan_without_points, key, unit_key):
    unit = 2e-4 if unit_key else 1e-3
    write_maps(
        "lidar/d{}.png", lambda depth, *_: np.rint(depth / unit).astype(np.uint16), views=range(1, VIEWS)
    )
    meta = json.loads(Path("scan/transforms.json").read_text()) | ({unit_key: unit} if unit_key else {})
    for index, frame in enumerate(meta["frames"]):
        frame[key] = f".\\lidar\\d{index:03d}.png"
    Path("scan/transforms.json").write_text(json.dumps(meta))
    with pytest.warns(UserWarning, match=r"1 depth map\(s\) are missing"):
        data = load()
    assert "depth" not in data.train[0].targets and depth_error(data) < 2e-4


@pytest.mark.parametrize(
    ("pattern", "encode"),
    [
        ("normals/{}.png", normal_colors((1, -1, -1))),
        ("normals/{}.png", normal_colors((1, 1, 1))),
        ("normal/{}_normal.png", normal_colors((-1, -1, -1))),
        ("normals/{}.png", normal_colors((1, 1, -1))),
        ("normals/{}.npy", lambda _, normals, __: np.moveaxis(normals, 2, 0).astype(np.float16)),
        ("normals/{}.npy", lambda _, normals, __: (normals + 1) / 2),
        ("normals/{}.exr", lambda _, normals, index: normals @ shapes.viewmats(VIEWS)[index][:3, :3]),
    ],
    ids=["opengl", "opencv", "negated", "directx", "planar", "0 to 1", "world"],
)
def test_normals_are_turned_to_the_cameras_axes(scan, pattern, encode):
    write_maps(pattern, encode)
    assert normal_error(load()) < 0.005


@pytest.mark.parametrize("signs", [(1, 1, 1), (1, -1, -1)])
def test_with_no_points_normals_are_in_the_usual_axes_that_face_the_camera(scan_without_points, signs):
    write_maps("normals/{}.png", normal_colors(signs))
    assert normal_error(load()) < 0.005


@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1)])
def test_maps_of_upright_photos_are_turned_to_the_stored_ones(scan, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for path in scan.glob("images/*"):
        Image.open(path).save(path, exif=exif)
    write_maps("depths/{}.png", lambda depth, *_: np.rot90(millimetres(depth), turns))
    write_maps(
        "normals/{}.npy", lambda _, normals, __: np.rot90(normals[..., [1, 0, 2]] * (turns, -turns, 1), turns)
    )
    data = load()
    assert depth_error(data) < 2e-4 and normal_error(data) < 1e-4


def test_maps_are_undistorted_and_downscaled_with_their_photos(scan_without_points):
    meta = json.loads(Path("scan/transforms.json").read_text()) | {"camera_model": "OPENCV", "k1": 0.2}
    Path("scan/transforms.json").write_text(json.dumps(meta))
    x, y = np.meshgrid(*((np.arange(side) + 0.5 - side / 2) / shapes.FOCAL for side in shapes.SIZE))
    radius = np.hypot(x, y)
    undone = np.interp(radius, (grid := np.linspace(0, 1, 999)) * (1 + 0.2 * grid**2), grid) / radius
    for index, viewmat in enumerate(shapes.viewmats(VIEWS)):  # of an endless floor
        rays = np.dstack([x * undone, y * undone, np.ones_like(x)]) @ viewmat[:3, :3]
        save(Path(f"scan/depths/{index:03d}.npy"), -np.linalg.inv(viewmat)[2, 3] / rays[..., 2])
    with pytest.warns(UserWarning, match="outside the undistorted image"):
        data = load(max_side=100)
    view = data.train[VIEWS - 1]
    heights = data.capture.to_capture.apply(
        unproject(view.targets["depth"], view.camera).cpu().double().numpy().reshape(-1, 3)
    )[:, 2]
    assert view.targets["depth"].shape == view.image.shape[:2] and np.abs(heights).mean() < 1e-3


@pytest.mark.parametrize(
    ("name", "values", "problem"),
    [
        (
            "002.png",
            np.arange(120 * 160 * 3, dtype=np.uint8).reshape(120, 160, 3),
            "has colours, as a preview does",
        ),
        ("002.png", np.ones((50, 50), np.uint16), "is 50x50, but its photo is 160x120"),
        ("002.png", np.zeros((120, 160), np.uint16), "has no known value"),
        ("002.npy", np.ones(7), r"has shape \(7,\)"),
        ("002.npy", np.array(["a"]), "a depth map holds real numbers"),
        ("002.png", None, "002.png"),
    ],
)
def test_a_map_that_cannot_be_used_is_named_and_the_others_count(scan, name, values, problem):
    write_maps("depths/{}.png", millimetres)
    path = scan / "depths" / name
    path.write_bytes(path.read_bytes()[:200]) if values is None else save(path, values)
    with pytest.warns(UserWarning, match=rf"skipped 1 depth map\(s\); the first is .*{problem}"):
        data = load()
    assert "depth" not in data.train[2].targets and depth_error(data) < 2e-4


def test_maps_that_match_no_photo_are_counted(scan):
    write_maps("depths/frame_{}.png", millimetres, views=range(3))
    with pytest.warns(UserWarning, match=r"3 depth map\(s\) match no photo"):
        assert load().capture.depth_kind is None


def test_metric_depth_seeds_the_start(scan_without_points, device):
    write_maps("depths/{}.png", millimetres)
    data = load(device=device)
    means = initialize(data, count=4000, steps=500).objects["capture"].means.detach().cpu().double().numpy()
    distances = shapes.nearest_surface(data.capture.to_capture.apply(means))[0]
    assert len(means) >= 1000 and distances.max() < 0.1 * shapes.footprint()


def surface_errors(result):
    """A held-out view's mean errors of depth, of its shape and of normals, by the kind of map for each."""
    data = Dataset.from_capture("scan", device="cpu")
    with torch.no_grad():
        frame = result.scene.cpu().render(camera=data.test[1].camera, geometry=True)
    depth, normals = truth(8)
    known = (depth > 0) & (frame.alpha.numpy() > 0.5)
    rendered, depth = frame.surface_depth.numpy()[known] * data.capture.to_capture.scale, depth[known]
    aligned = np.abs(np.polyval(np.polyfit(rendered, depth, 1), rendered) - depth).mean()
    return {
        "metric": np.abs(rendered - depth).mean(),
        "relative": aligned,
        "inverse": aligned,
        None: np.abs(frame.normal.numpy() - normals)[known].mean(),
    }


@pytest.mark.slow
def test_each_kind_of_map_makes_a_fits_surface_truer(scan, device):
    def fit():
        return renderkit.fit("scan", steps=300, count=4000, device=device)

    plain = surface_errors(fit())
    for folder, encode, kind in (
        ("depths", millimetres, "metric"),
        ("depths", disparity, "inverse"),
        ("depths", lambda depth, *_: (affine(depth) * 60000).astype(np.uint16), "relative"),
        ("normals", normal_colors((1, -1, -1)), None),
    ):
        write_maps(folder + "/{}.png", encode)
        errors, is_normal = surface_errors(result := fit()), folder == "normals"
        assert result.summary["priors"] == {
            "depth": 17 * (not is_normal),
            "depth_kind": kind,
            "normal": 17 * is_normal,
        }
        assert errors[kind] < 0.85 * plain[kind]
        shutil.rmtree(scan / folder)


@pytest.mark.parametrize("type", ["points", "spheres", "mvp"])
def test_the_other_types_train_on_depth_maps_too(scan, device, type):
    write_maps("depths/{}.png", millimetres, (40, 30))
    options = {
        "type": type,
        "steps": 2,
        "count": 2000,
        "max_side": 32,
        "device": device,
        "deterministic": True,
    }
    first, second = (renderkit.fit("scan", **options, depth_weight=weight).scene for weight in (1, 1e-3))
    assert not torch.equal(next(first.parameters()), next(second.parameters()))
    assert all(array.isfinite().all() for array in first.parameters())


def test_a_weight_of_zero_and_eval_leave_the_maps_unread_and_info_counts_them(scan, cli):
    write_maps("depths/{}.png", lambda *_: np.ones((5, 5), np.uint16))
    summary = renderkit.fit("scan", "run", steps=2, count=2500, depth_weight=0).summary
    assert "priors" not in summary and renderkit.evaluate("run", "scan")["psnr"] == summary["psnr"]
    assert cli("info", "scan", "--json").json["depth_maps"] == VIEWS
