import json
import math
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from renderkit.errors import InputError
from renderkit.io.captures import Capture, Intrinsics, PosedImage, is_capture, read_capture, read_photo
from renderkit.io.clouds import Cloud, write_cloud
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from tests.capture_files import (
    look_at,
    transform_matrix,
    write_colmap_binary,
    write_colmap_text,
    write_transforms,
)

pytestmark = pytest.mark.filterwarnings("error")

SIZE = (64, 48)
NAMES = ["a 1.png", "b.png", "c.png", "d.png", "e.png", "left/a 2.png"]
VIEWMATS = [look_at(eye) for eye in np.random.default_rng(0).normal(0, 3, (len(NAMES), 3))]
POINTS = [[665187.522, 0.5, 3.0], [4.0, -5.5, 6.125], [0.1, 0.2, 0.3], [-1.0, 0.0, 1.0]]
COLORS = [[255, 0, 51], [10, 20, 30], [0, 128, 200], [1, 2, 3]]
PINHOLE = Intrinsics(SIZE, 60, 62, 31, 25)
WRITERS = [write_colmap_binary, write_colmap_text, write_transforms]
PARAMS = {
    "SIMPLE_PINHOLE": [60, 31, 25],
    "PINHOLE": [60, 62, 31, 25],
    "SIMPLE_RADIAL": [60, 31, 25, -0.12],
    "RADIAL": [60, 31, 25, 0.15, -0.04],
    "OPENCV": [60, 62, 31, 25, -0.1, 0.03, 0.004, -0.007],
    "FULL_OPENCV": [60, 62, 31, 25, 0.3, -0.1, 0.004, -0.007, 0.02, 0.5, -0.05, 0.01],
    "OPENCV_FISHEYE": [22, 23, 31, 25, 0.05, -0.02, 0.006, -0.001],
    "SIMPLE_RADIAL_FISHEYE": [22, 31, 25, 0.04],
    "RADIAL_FISHEYE": [22, 31, 25, -0.03, 0.01],
}


def save_image(path, pixels=None, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", SIZE) if pixels is None else Image.fromarray(pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(path, **options)
    return path


def make_capture(folder, write=write_colmap_binary, model="PINHOLE", names=NAMES, photos="images", **more):
    for name in names:
        save_image(folder / photos / name)
    params = PARAMS.get(model, [60, 62, 31, 25, 0.9])
    return write(folder, names, VIEWMATS[: len(names)], model, SIZE, params, POINTS, COLORS, **more)


@contextmanager
def edit_transforms(folder):
    meta = json.loads((folder / "transforms.json").read_text())
    yield meta
    (folder / "transforms.json").write_text(json.dumps(meta))


def assert_complete(capture: Capture):
    assert [posed_image.name.removeprefix("images/") for posed_image in capture.images] == NAMES
    assert_allclose([posed_image.viewmat for posed_image in capture.images], VIEWMATS, atol=1e-12)
    assert {posed_image.intrinsics for posed_image in capture.images} == {PINHOLE}
    assert all(posed_image.path.is_file() for posed_image in capture.images)
    assert_array_equal(capture.points.positions, POINTS)
    assert_allclose(capture.points.colors * 255, COLORS, atol=1e-4)
    assert capture.missing == 0


def error_message(path):
    with pytest.raises(InputError) as caught:
        read_capture(path)
    return str(caught.value)


def noise(size=SIZE, channels=3):
    return np.random.default_rng(1).integers(0, 256, (size[1], size[0], channels), np.uint8).squeeze()


def make_posed_image(photo, intrinsics=PINHOLE, mask=None) -> PosedImage:
    return PosedImage(photo.name, photo, mask, np.eye(4), intrinsics, None)


# Layouts


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_reads_back(tmp_path, write):
    assert is_capture(make_capture(tmp_path, write))
    capture = read_capture(tmp_path)
    assert_complete(capture)
    assert capture.folder == tmp_path
    assert capture.format == ("transforms" if write is write_transforms else "colmap")
    assert set(capture.files) == {path for path in tmp_path.rglob("*.*") if path.suffix != ".png"}
    assert {(posed_image.split, posed_image.mask_path) for posed_image in capture.images} == {(None, None)}


@pytest.mark.parametrize(
    ("at", "photos"),
    [
        ("sparse/1", "images"),
        ("sparse", "images"),
        ("colmap/sparse/0", "images"),
        (".", "images"),
        (".", "."),
        ("sparse/0", "."),
        ("Sparse/0", "Images"),
        ("dense/sparse", "dense/images"),
        ("dense/0/sparse", "dense/0/images"),
        ("sparse/0", "images_4"),
    ],
)
def test_colmap_layouts(tmp_path, at, photos):
    make_capture(tmp_path, at=at, photos=photos)
    for path in (tmp_path, tmp_path / at):
        assert is_capture(path)
        assert_complete(read_capture(path))


def test_a_model_is_read_from_within(cwd, monkeypatch):
    monkeypatch.chdir(make_capture(cwd) / "sparse" / "0")
    assert_complete(capture := read_capture(Path()))
    assert capture.folder.resolve() == cwd.resolve()
    assert_complete(read_capture(Path("..")))


def test_the_largest_model_and_the_largest_photos_are_taken(tmp_path):
    make_capture(tmp_path, names=NAMES[:2], photos="images_8")
    make_capture(tmp_path, write_colmap_text, photos="images_2", at="sparse/1")
    (tmp_path / "sparse/1/rigs.txt").write_text("1 1 CAMERA 7\n")
    with pytest.warns(
        UserWarning, match=r"sparse/1 \(6 views\), and left out 1 more: .*sparse/0 \(2 views\)"
    ):
        assert_complete(capture := read_capture(tmp_path))
    assert capture.images[0].path.parent.name == "images_2"
    assert_complete(read_capture(tmp_path / "sparse/1"))


def test_points_from_a_ply_or_none(tmp_path):
    (make_capture(tmp_path) / "sparse/0/points3D.bin").unlink()
    assert read_capture(tmp_path).points is None
    (tmp_path / "sparse/0/points3D.txt").write_text("# none\n")
    assert read_capture(tmp_path).points is None
    write_cloud(tmp_path / "sparse/0/points3D.ply", Cloud(np.array([*POINTS, [0, np.nan, 0]])))
    with pytest.warns(UserWarning, match=r"points3D.ply: skipped 1 point"):
        assert_array_equal(read_capture(tmp_path).points.positions, POINTS)


def test_a_folder_that_is_not_a_capture_is_explained(tmp_path):
    assert "found nothing" in error_message(tmp_path)
    (tmp_path / "transforms.json").write_text('{"objects": {"a": {"type": "spheres"}}}')
    assert not any(map(is_capture, [tmp_path, tmp_path / "transforms.json", tmp_path / "absent"]))
    assert "sought a COLMAP model" in error_message(tmp_path)
    save_image(tmp_path / "images/a.jpg")
    assert not is_capture(tmp_path)
    assert "no camera poses" in error_message(tmp_path)
    assert f"renderkit poses {tmp_path} -o" in error_message(tmp_path)
    assert f"as in {make_capture(tmp_path / 'inner')}" in error_message(tmp_path)
    (tmp_path / "inner/sparse/0/cameras.bin").unlink()
    assert "no cameras.bin or cameras.txt" in error_message(tmp_path / "inner")
    (make_capture(tmp_path / "run") / "scene.yaml").touch()
    assert not is_capture(tmp_path / "run")


def test_detecting_a_capture_imports_no_reader():
    code = "import sys; from renderkit.io.captures import is_capture; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


# Finding photos and masks


@pytest.mark.parametrize("write", WRITERS)
def test_missing_photos_give_one_warning(tmp_path, write):
    images = make_capture(tmp_path, write) / "images"
    (images / "d.png").unlink()
    (images / "b.png").unlink()
    with pytest.warns(UserWarning, match=r"2 of 6 photos are missing.*b\.png") as caught:
        capture = read_capture(tmp_path)
    assert (len(caught), capture.missing, len(capture.images)) == (1, 2, 4)
    shutil.rmtree(images)
    assert "found none of its 6" in error_message(tmp_path)
    assert str(images) in error_message(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
def test_a_changed_case_or_suffix_is_found_if_unambiguous(tmp_path, write):
    images = make_capture(tmp_path, write) / "images"
    (images / "b.png").rename(images / "B.PNG")
    (images / "c.png").rename(images / "c.jpg")
    (images / "left").rename(images / "Left")
    assert_complete(read_capture(tmp_path))
    save_image(images / "c.webp")
    with pytest.warns(UserWarning, match=r"c\.png"):
        assert read_capture(tmp_path).missing == 1


def test_a_missing_photo_does_not_take_that_of_another_view(tmp_path):
    (make_capture(tmp_path, names=["a.jpg", "a.png"]) / "images/a.png").unlink()
    with pytest.warns(UserWarning, match=r"a\.png"):
        assert [posed_image.name for posed_image in read_capture(tmp_path).images] == ["a.jpg"]


@pytest.mark.parametrize(
    "prefix", ["./images/", "images\\", "C:\\scans\\fox\\", "/nowhere/", "../x/", "{}/images/"]
)
def test_paths_as_other_machines_write_them(tmp_path, prefix):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        for frame, name in zip(meta["frames"], NAMES, strict=True):
            frame["file_path"] = prefix.format(tmp_path) + name
    posed_images = read_capture(tmp_path).images
    assert [posed_image.path for posed_image in posed_images] == [
        tmp_path / "images" / name for name in NAMES
    ]
    inside = prefix in ("./images/", "images\\")
    assert [posed_image.name for posed_image in posed_images] == [
        f"images/{name}" if inside else Path(name).name for name in NAMES
    ]


@pytest.mark.parametrize("write", WRITERS)
def test_masks_by_name_or_stem(tmp_path, write):
    make_capture(tmp_path, write, names=["a.jpg", "b.jpg", "left/a.jpg"])
    masks = [save_image(tmp_path / "masks/a.jpg.png"), None, save_image(tmp_path / "masks/left/a.png")]
    assert [posed_image.mask_path for posed_image in read_capture(tmp_path).images] == masks


def test_mask_paths(tmp_path):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        meta["frames"][0]["mask_path"], meta["frames"][1]["mask_path"] = "cut\\0.png", "cut/1.png"
    mask = save_image(tmp_path / "cut/0.png")
    with pytest.warns(UserWarning, match=r"1 mask\(s\) are missing.*cut/1\.png"):
        assert [posed_image.mask_path for posed_image in read_capture(tmp_path).images] == [mask] + [None] * 5


# COLMAP's files


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t").replace("a\t", "a "),
        lambda text: text.replace("\n\n", "\n").strip(),
        lambda text: text.replace("\n", " \n\n  "),
        str.lower,
    ],
)
def test_colmap_text_allows_any_whitespace_and_case(tmp_path, change):
    for path in make_capture(tmp_path, write_colmap_text).glob("sparse/0/*"):
        path.write_bytes(change(path.read_text()).encode())
    assert_complete(read_capture(tmp_path))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cameras", " 25", "", "cameras.txt:2: PINHOLE takes 4 parameters"),
        ("cameras", "62", "-62", "focal lengths must be positive"),
        ("cameras", "62", "nan", "NaN"),
        ("cameras", "64", "640000", "out of range"),
        ("cameras", "7 ", "8 ", "has camera 7, which cameras.txt lacks"),
        ("images", " b.png", "", "images.txt:4: expected IMAGE_ID"),
        ("points3D", "6.125", "6,125", "points3D.txt:3: expected POINT3D_ID"),
        ("points3D", "255", "256", "colours outside"),
    ],
)
def test_malformed_colmap_text_is_reported(tmp_path, name, old, new, message):
    path = make_capture(tmp_path, write_colmap_text) / f"sparse/0/{name}.txt"
    path.write_text(path.read_text().replace(old, new))
    assert message in error_message(tmp_path)


@pytest.mark.parametrize("name", ["cameras", "images", "points3D"])
def test_damaged_binary_files(tmp_path, name):
    path = make_capture(tmp_path) / f"sparse/0/{name}.bin"
    whole = path.read_bytes()
    counts = [struct.pack("<Q", count) + whole[8:] for count in (0, 2**26, 2**64 - 1)]
    for data in [*counts, *(whole[:length] for length in range(0, len(whole), 7))]:
        path.write_bytes(data)
        assert f"{path}: is truncated or damaged" in error_message(tmp_path)


def test_unknown_camera_models_are_rejected_by_name(tmp_path):
    assert "SPHERICAL is not supported" in error_message(
        make_capture(tmp_path, write_colmap_text, "SPHERICAL")
    )
    path = make_capture(tmp_path) / "sparse/0/cameras.bin"
    path.write_bytes(path.read_bytes()[:12] + struct.pack("<i", 99) + path.read_bytes()[16:])
    assert "number 99 is not supported" in error_message(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
def test_views_with_no_pose_or_a_repeated_photo_are_skipped(tmp_path, write):
    make_capture(tmp_path, write)
    unposed = np.eye(4)
    unposed[0, 3] = np.nan
    views = [*NAMES, "f.png", "b.png"], [*VIEWMATS, unposed, np.eye(4)]
    write(tmp_path, *views, "PINHOLE", SIZE, PARAMS["PINHOLE"], POINTS, COLORS)
    with pytest.warns(UserWarning, match=r"NaN.*f\.png"), pytest.warns(UserWarning, match=r"listed.*b\.png"):
        assert_complete(read_capture(tmp_path))


# The dialects of transforms.json


def test_blender_scenes(tmp_path):
    for split, viewmat in zip(["train", "val", "test"], VIEWMATS, strict=False):
        save_image(tmp_path / split / "r_0.png")
        save_image(tmp_path / split / "r_0_depth_0001.png")
        frames = [{"file_path": f"./{split}/r_0", "transform_matrix": transform_matrix(viewmat)}]
        meta = {"camera_angle_x": 2 * math.atan(0.5), "frames": frames}
        (tmp_path / f"transforms_{split}.json").write_text(json.dumps(meta))
    posed_images = read_capture(tmp_path).images
    assert [(posed_image.name, posed_image.split) for posed_image in posed_images] == [
        (f"{s}/r_0.png", s) for s in ("test", "train", "val")
    ]
    assert posed_images[0].intrinsics.size == SIZE
    assert_allclose(posed_images[0].intrinsics.matrix(), [[64, 0, 32], [0, 64, 24], [0, 0, 1]])
    assert is_capture(tmp_path / "transforms_val.json")
    assert [posed_image.split for posed_image in read_capture(tmp_path / "transforms_val.json").images] == [
        None
    ]
    (tmp_path / "transforms_train.json").unlink()
    assert "name the one to read" in error_message(tmp_path)


def test_transforms_values_may_have_loose_types(tmp_path):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        meta |= {"w": 64.0, "h": "48", "k1": 0, "k4": None, "is_fisheye": False, "camera_model": "opencv"}
        for frame in meta["frames"]:
            frame["transform_matrix"] = (np.multiply(frame["transform_matrix"], [3, 3, 3, 1])[:3]).tolist()
    path = tmp_path / "transforms.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert_complete(read_capture(path))


def test_per_frame_intrinsics_override_the_top_level(tmp_path):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        meta["frames"][0] |= {"fl_x": 50, "fl_y": 51, "cx": 30, "k1": 0.1, "k4": 0.2}
        meta["frames"][1] |= {"camera_angle_x": 2, "is_fisheye": True}
        meta["frames"][2] |= {"distortion_params": [1, 2, 0, 0, 3, 4]}
    assert [posed_image.intrinsics for posed_image in read_capture(tmp_path).images[:4]] == [
        Intrinsics(SIZE, 50, 51, 30, 25, radial=(0.1, 0, 0, 0.2)),
        Intrinsics(SIZE, 32, 32, 31, 25, "fisheye"),
        Intrinsics(SIZE, 60, 62, 31, 25, radial=(1, 2), tangential=(3, 4)),
        PINHOLE,
    ]


@pytest.mark.parametrize(
    ("lists", "splits"),
    [
        ({"test_filenames": ["./images/b.png"]}, ["train", "test", "train"]),
        ({"train_filenames": ["images/c.png"], "test_filenames": ["images/b.png"]}, ["val", "test", "train"]),
    ],
)
def test_lists_of_splits(tmp_path, lists, splits):
    make_capture(tmp_path, write_transforms, names=NAMES[:3], **lists)
    assert [posed_image.split for posed_image in read_capture(tmp_path).images] == splits


def test_applied_transform_applies_to_colmaps_points_but_not_the_ply(tmp_path):
    applied = [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 2]]
    make_capture(make_capture(tmp_path, at="colmap/sparse/0"), write_transforms, applied_transform=applied)
    assert_complete(read_capture(tmp_path))
    (tmp_path / "points.ply").unlink()
    with pytest.warns(UserWarning, match=r"points\.ply, is missing"):
        assert_allclose(read_capture(tmp_path).points.positions, [[x, z, 2 - y] for x, y, z in POINTS])


@pytest.mark.parametrize(
    ("top_keys", "frame_keys", "message"),
    [
        ({"frames": {}}, {}, "sought a list `frames`"),
        ({"frames": []}, {}, "lists no photos"),
        ({"frames": [{"image": "a"}]}, {}, "found the keys image"),
        ({"fl_x": None, "fl_y": None}, {}, "has no focal length"),
        ({"h": None}, {}, "only one of w and h"),
        ({"cx": "1,5"}, {}, "cx must be a number"),
        ({"orthographic": True}, {}, "ORTHOGRAPHIC is not supported"),
        ({"ftheta_p0": 0}, {}, "FTHETA is not supported"),
        ({"camera_model": "VR180_L"}, {}, "VR180_L is not supported"),
        ({"camera_model": "FOV"}, {}, "or name the COLMAP model"),
        ({"fisheye_crop_radius": -1}, {}, "positive number of pixels"),
        ({}, {"camera_angle_x": 45}, "in radians"),
        ({}, {"transform_matrix": [1, 2]}, "frames[0].transform_matrix: expected 3 or 4 rows"),
        ({}, {"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirror"),
        ({}, {"transform_matrix": np.diag([1, 2, 1, 1]).tolist()}, "not a rotation"),
        ({}, {"transform_matrix": VIEWMATS[0].T.tolist()}, "transpose it"),
    ],
)
def test_malformed_transforms_are_reported(tmp_path, top_keys, frame_keys, message):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        meta["frames"][0] |= frame_keys
        meta |= top_keys
    assert message in error_message(tmp_path)


# Intrinsics and undistortion


def project(model, params, ray):
    """One ray's pixel, by the formulas of OpenCV's manual."""
    single = model.startswith(("SIMPLE", "RADIAL"))
    fx, fy, cx, cy, *coefficients = [params[0]] * single + params + [0] * 8
    x, y, z = ray
    if "FISHEYE" in model:
        theta, azimuth = math.atan2(math.hypot(x, y), z), math.atan2(y, x)
        theta_d = (
            theta
            + coefficients[0] * theta**3
            + coefficients[1] * theta**5
            + coefficients[2] * theta**7
            + coefficients[3] * theta**9
        )
        return fx * theta_d * math.cos(azimuth) + cx, fy * theta_d * math.sin(azimuth) + cy
    k1, k2, p1, p2, k3, k4, k5, k6 = coefficients[:8]
    x, y = x / z, y / z
    r = math.hypot(x, y)
    factor = (1 + k1 * r**2 + k2 * r**4 + k3 * r**6) / (1 + k4 * r**2 + k5 * r**4 + k6 * r**6)
    u = x * factor + 2 * p1 * x * y + p2 * (r**2 + 2 * x**2)
    v = y * factor + p1 * (r**2 + 2 * y**2) + 2 * p2 * x * y
    return fx * u + cx, fy * v + cy


def pixel_ray(intrinsics, column, row):
    x, y = (column + 0.5 - intrinsics.cx) / intrinsics.fx, (row + 0.5 - intrinsics.cy) / intrinsics.fy
    r = math.hypot(x, y)
    return (
        (x * math.sin(r) / r, y * math.sin(r) / r, math.cos(r))
        if intrinsics.model == "fisheye"
        else (x, y, 1)
    )


@pytest.mark.parametrize("model", PARAMS)
def test_undistortion_matches_each_models_formula(tmp_path, model):
    (intrinsics,) = {
        read_capture(make_capture(tmp_path / w.__name__, w, model, ["a.png"])).images[0].intrinsics
        for w in WRITERS
    }
    undistorted, remap = intrinsics.undistort()
    assert (undistorted.size, undistorted.model, undistorted.distorted) == (SIZE, intrinsics.model, False)
    assert (remap is None) == model.endswith("PINHOLE")
    want = np.array(
        [[project(model, PARAMS[model], pixel_ray(undistorted, x, y)) for x in range(64)] for y in range(48)]
    )
    if remap is None:
        assert undistorted is intrinsics
        remap = np.stack(np.meshgrid(np.arange(64), np.arange(48)), 2) + 0.5
    elif intrinsics.model == "fisheye":
        want[((want < 0) | (want > SIZE)).any(2)] = np.nan
    assert_allclose(remap, want, atol=1e-4)


@pytest.mark.parametrize(
    "intrinsics",
    [
        Intrinsics(SIZE, 60, 62, 31, 25, radial=(-0.2,)),
        Intrinsics(SIZE, 60, 62, 31, 25, radial=(0.3,)),
        Intrinsics(SIZE, 60, 62, 31, 25, radial=(0.2, -0.6), tangential=(0.01, -0.02)),
    ],
)
def test_an_undistorted_pinhole_fills_the_photo(intrinsics: Intrinsics):
    remap = intrinsics.undistort()[1]
    assert remap.dtype == np.float32
    assert_allclose(remap.min((0, 1)), 0.5, atol=0.3)
    assert_allclose(remap.max((0, 1)), np.subtract(SIZE, 0.5), atol=0.3)


def test_a_crop_that_leaves_out_the_principal_point():
    undistorted, remap = Intrinsics(SIZE, 90, 90, -10, 25, radial=(0.1,)).undistort()
    for x, y in [(0, 0), (63, 0), (0, 47), (63, 47)]:
        want = project("SIMPLE_RADIAL", [90, -10, 25, 0.1], pixel_ray(undistorted, x, y))
        assert_allclose(remap[y, x], want, atol=1e-4)
    assert (np.ptp(remap, (0, 1)) > np.multiply(SIZE, 0.93)).all()


def test_undistortion_samples_only_the_monotonic_range():
    remap = Intrinsics(SIZE, 40, 40, 32, 24, radial=(-0.4,)).undistort()[1]
    assert (np.diff(remap[..., 0], axis=1) > 0).all()
    assert (np.diff(remap[..., 1], axis=0) > 0).all()
    assert np.ptp(remap[..., 0]) > 40
    row = Intrinsics(SIZE, 20, 20, 32, 24, "fisheye", (-0.3,)).undistort()[1][24, :, 0]
    assert_array_equal(np.isnan(row), np.abs(np.arange(64) - 31.5) / 20 > 0.9**-0.5)
    with pytest.raises(InputError, match="folds over"):
        Intrinsics(SIZE, 40, 40, 32, 24, radial=(-1e4,)).undistort()


# Photos


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("max_side", [None, 403, 201, 101, 50, 45])
def test_downscaling_keeps_pixels_aligned_with_the_intrinsics(tmp_path, suffix, max_side):
    x, y = np.meshgrid(np.arange(403) + 0.5, np.arange(301) + 0.5)
    blob = np.rint(250 * np.exp(-((x - 330) ** 2 + (y - 230) ** 2) / 500)).astype(np.uint8)
    intrinsics = Intrinsics((1613, 1205), 900, 900, 330 * 1613 / 403, 230 * 1205 / 301)
    photo = read_photo(
        make_posed_image(save_image(tmp_path / f"a{suffix}", blob, quality=100), intrinsics), max_side
    )
    height, width, channels = photo.pixels.shape
    assert (width, channels, photo.intrinsics.size) == (max_side or 403, 3, (width, height))
    mass = photo.pixels[..., 0] / photo.pixels[..., 0].sum()
    center = mass.sum(0) @ np.arange(width) + 0.5, mass.sum(1) @ np.arange(height) + 0.5
    assert_allclose(center, (photo.intrinsics.cx, photo.intrinsics.cy), atol=0.03)
    assert photo.intrinsics.fx == pytest.approx(900 * width / 1613)


def test_downscaling_is_antialiased(tmp_path):
    assert read_photo(make_posed_image(save_image(tmp_path / "a.png", noise())), 8).pixels.std() < 12


def test_alpha_is_premultiplied_and_kept_only_if_used(tmp_path):
    pixels = noise(channels=4)
    posed_image = make_posed_image(save_image(tmp_path / "a.png", pixels))
    uint8 = read_photo(posed_image, None).pixels
    assert_allclose(uint8[..., :3], pixels[..., :3] * (pixels[..., 3:] / 255), atol=0.51)
    assert_array_equal(uint8[..., 3], pixels[..., 3])
    pixels[:, :31], pixels[:, 31:] = (255, 0, 0, 0), (0, 255, 0, 255)
    uint8 = read_photo(make_posed_image(save_image(posed_image.path, pixels)), 20).pixels
    assert not uint8[..., 0].any()
    assert_array_equal(uint8[..., 1], uint8[..., 3])
    pixels[..., 3] = 255
    assert_array_equal(
        read_photo(make_posed_image(save_image(posed_image.path, pixels)), None).pixels, pixels[..., :3]
    )


def test_high_depth_photos_are_converted_to_uint8(tmp_path):
    gray = noise(channels=1)
    save_image(tmp_path / "a.png", gray.astype(np.uint16) * 257)
    for name in ("a.tif", "a.exr"):
        write_image(tmp_path / name, ImageBuffer.from_array(gray, name))
    for path in tmp_path.iterdir():
        assert_array_equal(read_photo(make_posed_image(path), None).pixels, np.dstack([gray] * 3))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotates_a_photo_only_to_fit_its_camera(tmp_path, suffix, orientation):
    path = save_image(tmp_path / f"a{suffix}", noise(), orientation)
    photo = read_photo(make_posed_image(path), None)
    assert_array_equal(photo.pixels, noise())
    with Image.open(save_image(tmp_path / "b.png", noise(), orientation)) as image:
        upright = np.array(ImageOps.exif_transpose(image))
    edges = {(0, -1): noise()[0], (0, 1): noise()[-1], (-1, 0): noise()[:, 0], (1, 0): noise()[:, -1]}
    assert edges[photo.up].sum() == upright[0].sum()

    tall = Intrinsics(SIZE[::-1], 60, 60, 24, 32)
    if orientation < 5:
        with pytest.raises(InputError, match="is 64x48, but its camera is 48x64"):
            read_photo(make_posed_image(path, tall), None)
        return
    for mask in (noise()[..., 0], upright[..., 0]):
        for intrinsics, want in ((PINHOLE, noise()), (tall, upright)):
            photo = read_photo(
                make_posed_image(path, intrinsics, save_image(tmp_path / "mask.png", mask)), None
            )
            assert_array_equal(photo.pixels, want)
            assert_array_equal(photo.mask, want[..., 0])
    assert photo.up == (0, -1)


@pytest.mark.parametrize(
    "encode",
    [
        lambda on: on,
        lambda on: on.astype(np.uint8),
        lambda on: on.astype(np.uint16),
        lambda on: np.dstack([on * np.uint8(255)] * 3),
        lambda on: np.dstack([np.zeros_like(on), on]) * np.uint8(255),
        lambda on: on.repeat(2, 0).repeat(2, 1),
        lambda on: on[::2, ::2],
    ],
)
def test_kinds_of_mask(tmp_path, encode):
    on = np.zeros(SIZE[::-1], bool)
    on[8:20, 30:] = True
    posed_image = make_posed_image(
        save_image(tmp_path / "a.jpg"), mask=save_image(tmp_path / "mask.png", encode(on))
    )
    assert_array_equal(read_photo(posed_image, None).mask, on * 255)
    assert_array_equal(read_photo(posed_image, 32).mask, on[::2, ::2] * 255)


def test_a_truncated_photo_or_mismatched_mask_is_reported(tmp_path):
    path = save_image(tmp_path / "a.jpg", noise())
    with pytest.raises(InputError, match=r"mask\.png: is 9x9, but its photo is 64x48"):
        read_photo(make_posed_image(path, mask=save_image(tmp_path / "mask.png", noise((9, 9)))), None)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.jpg: the image is truncated"):
        read_photo(make_posed_image(path), 16)


def test_photos_are_read_from_threads(tmp_path):
    limit, posed_image = Image.MAX_IMAGE_PIXELS, make_posed_image(save_image(tmp_path / "a.jpg", noise()))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: read_photo(posed_image, 20).pixels.tobytes(), range(200)))) == 1
    assert limit == Image.MAX_IMAGE_PIXELS


# The command


def test_info(cli, cwd):
    make_capture(cwd / "scan", model="RADIAL_FISHEYE")
    summary = cli("info", "scan", "--json").json
    assert summary.pop("files") == [f"scan/sparse/0/{name}.bin" for name in ("cameras", "images", "points3D")]
    assert summary == {
        "kind": "capture",
        "format": "colmap",
        "views": 6,
        "missing": 0,
        "splits": {},
        "masks": 0,
        "depth_maps": 0,
        "normal_maps": 0,
        "cameras": {"count": 1, "models": ["fisheye"], "distorted": True},
        "size": [64, 48],
        "count": 4,
        "bounds": [np.min(POINTS, 0).tolist(), np.max(POINTS, 0).tolist()],
    }
    assert "scan: colmap capture, 6 views" in cli("info", "scan").out
    shutil.rmtree(cwd / "scan/sparse")
    outcome = cli("info", "scan")
    assert outcome.code == 2
    assert "no camera poses" in outcome.err


# Real files


def test_bottle(shared):
    capture = read_capture(shared / "data/captures/bottle")
    assert (len(capture.images), capture.points.count, capture.missing) == (51, 4402, 0)
    assert_allclose(np.median(capture.points.positions, 0), [-0.258, 0.969, 17.362], atol=1e-3)
    first = capture.images[0]
    assert (first.name, first.intrinsics.size) == ("input_0001.jpg", (946, 532))
    assert_allclose(np.linalg.inv(first.viewmat)[:3, 3], [-2.3277, 0.8815, -0.4595], atol=1e-4)
    assert_allclose(first.viewmat[2, :3], [0.4170, 0.0625, 0.9067], atol=1e-4)
    photo = read_photo(first, 1600)
    assert photo.pixels.shape == (266, 473, 3)
    assert_allclose(photo.intrinsics.matrix()[:2] * 2, [[813.0569, 0, 473], [0, 857.1855, 266]], atol=1e-4)


def test_fox(shared):
    with pytest.warns(UserWarning, match=r"17 of 67 .* images/0005\.jpg"):
        capture = read_capture(shared / "data/captures/fox")
    assert (len(capture.images), capture.missing, capture.points) == (50, 17, None)
    viewmats = np.array([posed_image.viewmat for posed_image in capture.images])
    depths = viewmats[:, 2] @ [0.080, -0.055, -0.093, 1]
    assert_allclose([depths.min(), depths.max()], [3.7, 6.3], atol=0.06)
    assert viewmats[:, 1, 2].mean() < -0.9
    intrinsics = read_photo(capture.images[0], None).intrinsics
    assert (intrinsics.size, intrinsics.cx, intrinsics.radial) == (
        (270, 480),
        554.558 / 4,
        (0.0578421, -0.0805099),
    )
    assert intrinsics.undistort()[0].fx == pytest.approx(intrinsics.fx, rel=0.02)


def test_every_image_format_reads_as_a_photo(shared):
    for path in sorted((shared / "data/images").iterdir()):
        want = read_image(path).clip().expand_channels(rgb=True, alpha=False)
        photo = read_photo(make_posed_image(path, Intrinsics(want.size, 1, 1, 0, 0)), None)
        means = photo.pixels.mean((0, 1)) / 255
        assert_allclose(means, want.premultiply().mean((0, 1), float), atol=0.003, err_msg=path.name)
