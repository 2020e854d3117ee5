"""The masks, camera models, colours and layouts that capture tools write."""

import json
import math

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from renderkit.io.captures import Intrinsics, Photo, read_capture, read_photo, reject_unsupported_capture
from renderkit.io.captures.camera_models import panorama_intrinsics
from renderkit.io.captures.colors import assign_tone_curve
from renderkit.io.captures.intrinsics import covered_fraction
from renderkit.io.captures.panorama import cube_face_remap, split_panorama
from renderkit.io.captures.tone_curve import ToneCurve
from tests.capture_files import (
    DISPLAY_P3,
    write_colmap_binary,
    write_colmap_text,
    write_exr,
    write_transforms,
)
from tests.io.test_captures import (
    NAMES,
    PINHOLE,
    SIZE,
    VIEWMATS,
    WRITERS,
    edit_transforms,
    error_message,
    make_capture,
    make_posed_image,
    noise,
    pixel_ray,
    save_image,
)

pytestmark = pytest.mark.filterwarnings("error")

MASK = np.zeros(SIZE[::-1], bool)
MASK[8:20, 30:] = True


def first_photo(folder, max_side=None) -> Photo:
    return read_photo(read_capture(folder).images[0], max_side)


# Masks


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "mask",
    [
        "images/a.jpg.mask.png",
        "images/a.mask.png",
        "images/a_mask.png",
        "images/.mask/a.png",
        "images/_mask/a.jpg",
        "masks/a.jpg.mask.png",
        "masks/a.mask.png",
        "masks/A_Mask.PNG",
        "masks_2/a.png",
        "mask/a.png",
    ],
)
def test_each_name_of_a_mask(tmp_path, write, mask):
    make_capture(tmp_path, write, names=["a.jpg", "b.jpg"])
    save_image(tmp_path / mask, MASK, format="PNG")
    assert [posed_image.mask_path for posed_image in read_capture(tmp_path).images] == [tmp_path / mask, None]
    assert_array_equal(first_photo(tmp_path).mask, MASK * 255)


def test_realityscans_layer_folders(tmp_path):
    make_capture(tmp_path, names=["layers/.geometry/a.jpg"])
    mask = save_image(tmp_path / "images/layers/.mask/a.png")
    assert read_capture(tmp_path).images[0].mask_path == mask


def test_a_rigs_masks_stay_with_their_cameras(tmp_path):
    make_capture(tmp_path, names=["left/0.jpg", "right/0.jpg"])
    mask = save_image(tmp_path / "masks/right/0.jpg.png")
    assert [posed_image.mask_path for posed_image in read_capture(tmp_path).images] == [None, mask]


def test_a_listed_photo_is_never_a_mask(tmp_path):
    make_capture(tmp_path, names=["a.png", "a_mask.png"])
    assert [posed_image.mask_path for posed_image in read_capture(tmp_path).images] == [None, None]


@pytest.mark.parametrize("write", WRITERS)
def test_masks_that_match_no_photo_are_counted(tmp_path, write):
    make_capture(tmp_path, write)
    for name in ("masks/b.png", "masks_2/b.png", "masks/._b.png"):
        save_image(tmp_path / name, format="PNG")
    for name in ("masks/0001.png", "masks/far/c.png", "images/z.jpg.mask.png", "mask.png"):
        save_image(tmp_path / name)
    with pytest.warns(UserWarning, match=r"4 mask\(s\) match no photo.*z\.jpg\.mask\.png"):
        assert sum(posed_image.masked for posed_image in read_capture(tmp_path).images) == 1


def test_masks_that_only_colmaps_project_names(tmp_path):
    (make_capture(tmp_path) / "sparse/0/project.ini").write_text(
        "[ImageReader]\nmask_path=\ncamera_mask_path=\nx=1\n"
    )
    read_capture(tmp_path)
    (tmp_path / "sparse/0/project.ini").write_text("[ImageReader]\nmask_path=\ncamera_mask_path=D:/rim.png\n")
    with pytest.warns(UserWarning, match="masks of its camera_mask_path are not used"):
        read_capture(tmp_path)


def test_a_dynamic_mask_hides_what_is_not_black_and_joins_the_mask(tmp_path):
    make_capture(tmp_path, write_transforms, names=["a.jpg"])
    save_image(
        tmp_path / "images/dynamic_mask_a.png", np.where(MASK[..., None], 0, [1, 0, 0]).astype(np.uint8)
    )
    assert_array_equal(first_photo(tmp_path).mask, MASK * 255)
    save_image(tmp_path / "masks/a.png", np.roll(MASK, 4, 0))
    assert_array_equal(first_photo(tmp_path).mask, (MASK & np.roll(MASK, 4, 0)) * 255)


@pytest.mark.parametrize("downscale", [1, 2])
def test_a_fisheyes_crop_radius(tmp_path, downscale):
    make_capture(tmp_path, write_transforms, "OPENCV_FISHEYE", ["a.png"], fisheye_crop_radius=20)
    y, x = (np.mgrid[: 48 // downscale, : 64 // downscale] + 0.5) * downscale
    assert_array_equal(first_photo(tmp_path, 64 // downscale).mask, (np.hypot(x - 32, y - 24) <= 20) * 255)


def test_one_mask_of_labels_for_a_capture_that_was_moved(tmp_path):
    make_capture(tmp_path, write_transforms, mask_path="/elsewhere/scan/rgb_mask.png")
    save_image(tmp_path / "rgb_mask.png", (MASK * (1 + noise(channels=1) % 3)).astype(np.uint8))
    assert all(posed_image.masked for posed_image in read_capture(tmp_path).images)
    assert_array_equal(first_photo(tmp_path).mask, MASK * 255)


# Camera models

RAYS = (0.45, -0.3, 1), (-0.2, 0.35, 1)
# The parameters, and where pycolmap 4.2.1's `Camera.img_from_cam` puts the RAYS.
PROJECTED = {
    "FOV": ([40, 42, 31, 25, 0.9], [[48.80544, 12.53619], [22.81084, 40.04757]]),
    "THIN_PRISM_FISHEYE": (
        [22, 23, 31, 25, 0.05, -0.02, 0.004, -0.007, 0.006, -0.001, 0.003, -0.005],
        [[40.0826, 18.64897], [26.75333, 32.74247]],
    ),
    "RAD_TAN_THIN_PRISM_FISHEYE": (
        [
            22,
            23,
            31,
            25,
            0.05,
            -0.02,
            0.006,
            -0.001,
            0.0002,
            -1e-05,
            0.004,
            -0.007,
            0.003,
            -0.001,
            -0.005,
            0.002,
        ],
        [[40.28027, 18.49148], [26.83715, 32.6171]],
    ),
    "SIMPLE_DIVISION": ([60, 31, 25, -0.2], [[56.58204, 7.9453], [19.36654, 45.35856]]),
    "DIVISION": ([60, 62, 31, 25, 0.15], [[59.30159, 5.50335], [18.69231, 47.25641]]),
    "SIMPLE_FISHEYE": ([22, 31, 25], [[40.07526, 18.94982], [26.81749, 32.31939]]),
    "FISHEYE": ([22, 23, 31, 25], [[40.07526, 18.67482], [26.81749, 32.65209]]),
    "EUCM": ([22, 23, 31, 25, 0.6, 1.1], [[40.0842, 18.66859], [26.81519, 32.6563]]),
    "EQUIRECTANGULAR": ([64, 48], [[36.30715, 19.91989], [29.98935, 29.0513]]),
}


@pytest.mark.parametrize("write", [write_colmap_binary, write_colmap_text])
@pytest.mark.parametrize("model", PROJECTED)
def test_colmaps_further_models_project_as_in_colmap(tmp_path, write, model):
    params, pixels = PROJECTED[model]
    save_image(tmp_path / "images/a.png")
    intrinsics = (
        read_capture(write(tmp_path, ["a.png"], VIEWMATS[:1], model, SIZE, params)).images[0].intrinsics
    )
    x, y, z = np.transpose(RAYS)
    if intrinsics.model == "fisheye":
        x, y = (axis * np.arctan(np.hypot(x, y)) / np.hypot(x, y) for axis in (x, y))
    elif intrinsics.is_panorama:
        x, y = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))
    assert_allclose(np.transpose(intrinsics.distort_to_pixels(x, y)), pixels, atol=1e-4)
    if intrinsics.distorted:
        undistorted, remap = intrinsics.undistort()
        x, y = np.array([[20.5 - undistorted.cx], [10.5 - undistorted.cy]]) / [
            [undistorted.fx],
            [undistorted.fy],
        ]
        assert_allclose(remap[10, 20], np.ravel(intrinsics.distort_to_pixels(x, y)), atol=1e-3)
        assert covered_fraction(remap) > 0.8


def test_arias_fisheye624_is_colmaps_thin_prism_model(tmp_path):
    params = PROJECTED[model := "RAD_TAN_THIN_PRISM_FISHEYE"][0]
    save_image(tmp_path / "a/images/a.png")
    want = read_capture(write_colmap_binary(tmp_path / "a", ["a.png"], VIEWMATS[:1], model, SIZE, params))
    keys = {"camera_model": "FISHEYE624", "fl_x": 22, "fl_y": 23, "distortion_params": params[4:]}
    assert (
        read_capture(make_capture(tmp_path / "b", write_transforms, **keys)).images[0].intrinsics
        == want.images[0].intrinsics
    )


def test_spectacular_ais_model_key(tmp_path):
    with edit_transforms(make_capture(tmp_path, write_transforms, camera_model=None)) as meta:
        meta["model"] = "OPENCV_FISHEYE"
    assert read_capture(tmp_path).images[0].intrinsics.model == "fisheye"
    with edit_transforms(tmp_path) as meta:
        meta["model"] = "iPhone 15"
    assert read_capture(tmp_path).images[0].intrinsics == PINHOLE


def test_the_covered_fraction_is_the_area_that_is_read():
    grid = np.stack(np.meshgrid(np.arange(64.0), np.arange(48.0)), 2)
    assert covered_fraction(grid * (0.5, 0.8)) == pytest.approx(0.4)


@pytest.mark.parametrize("value", ["-nan(ind)", "nan(snan)", "-1.#IND00", "1.#QNAN", "1.#INF", "nan", "-60"])
def test_only_the_views_of_a_diverged_camera_are_skipped(tmp_path, value):
    model = make_capture(tmp_path, write_colmap_text) / "sparse/0"
    with (model / "cameras.txt").open("a") as file:
        file.write(f"8 PINHOLE 64 48 {value} {value} 32 24\n")
    (model / "images.txt").write_text((model / "images.txt").read_text().replace("7 c.png", "8 c.png"))
    with pytest.warns(UserWarning, match=r"skipped 1 view\(s\) with an unusable camera.*c\.png"):
        assert [posed_image.name for posed_image in read_capture(tmp_path).images] == NAMES[:2] + NAMES[3:]


def test_a_nan_skips_only_its_pose_point_or_frame(tmp_path):
    model = make_capture(tmp_path / "a", write_colmap_text) / "sparse/0"
    (model / "points3D.txt").write_text((model / "points3D.txt").read_text().replace("6.125", "-nan(ind)"))
    with (model / "images.txt").open("a") as file:
        file.write("99 -nan(ind) 0 0 0 0 0 0 7 f.png\n-nan(ind) 2.5 -1\n")
    with pytest.warns(UserWarning, match="skipped 1 point"), pytest.warns(UserWarning, match=r"pose.*f\.png"):
        capture = read_capture(tmp_path / "a")
    assert (len(capture.images), capture.points.count) == (6, 3)
    with edit_transforms(make_capture(tmp_path / "b", write_transforms)) as meta:
        meta["frames"][1]["camera_angle_x"] = math.nan
    with pytest.warns(UserWarning, match=r"unusable camera.*b\.png"):
        assert len(read_capture(tmp_path / "b").images) == 5


# Panoramas


@pytest.mark.parametrize(
    ("keys", "size", "latitude_to_row"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, (128, 64), lambda latitude: 32 + 64 * latitude / math.pi),
        ({"latlong": True}, (128, 48), lambda latitude: 24 + 48 * latitude / math.pi),
        ({"equirectangular": True}, (128, 64), lambda latitude: 32 + 32 * math.sin(latitude)),
        (
            {"camera_model": "EQUIRECTANGULAR", "fl_x": 64, "fl_y": 64, "cx": 64, "cy": 32},
            (128, 50),
            lambda latitude: row if (row := 32 + 64 * latitude / math.pi) < 50.5 else math.nan,
        ),
    ],
    ids=["nerfstudio", "latlong", "equal area", "cropped"],
)
def test_each_face_of_a_panorama_reads_the_direction_that_it_shows(tmp_path, keys, size, latitude_to_row):
    make_capture(tmp_path, write_transforms, names=["a.png"], w=size[0], h=size[1], **keys)
    (posed_image,) = read_capture(tmp_path).images
    views = split_panorama(posed_image)
    assert_allclose(sum(view.viewmat[2, :3] for view in views), 0, atol=1e-12)
    for view in views:
        assert np.linalg.det(view.viewmat) == pytest.approx(1)
        assert_allclose(np.linalg.inv(view.viewmat)[:, 3], np.linalg.inv(posed_image.viewmat)[:, 3])
        intrinsics, remap = cube_face_remap(posed_image.intrinsics, view.face)
        for column, row in [(0, 0), (7, 30), (40, 11)]:
            x, y, z = (
                posed_image.viewmat[:3, :3] @ view.viewmat[:3, :3].T @ pixel_ray(intrinsics, column, row)
            )
            want = np.array(
                [64 + 64 * math.atan2(x, z) / math.pi, latitude_to_row(math.atan2(y, math.hypot(x, z)))]
            )
            assert_allclose(remap[row, column], want + 0 * want[1], atol=1e-3)


def test_max_side_limits_a_panoramas_faces(tmp_path):
    posed_image = make_posed_image(
        save_image(tmp_path / "a.png", noise((512, 256))), panorama_intrinsics((512, 256))
    )
    assert cube_face_remap(read_photo(posed_image, 50).intrinsics, "up")[0].size == (50, 50)
    assert cube_face_remap(read_photo(posed_image, 500).intrinsics, "up")[0].size == (163, 163)


# What is left out


@pytest.mark.parametrize(
    ("top_keys", "frame_keys", "message"),
    [
        ({"rolling_shutter": [0, 0, 1]}, {}, "`rolling_shutter` in 6 view"),
        ({"rolling_shutter_time": 0.01, "exposure_time": 0.02}, {}, "in 6 view.* and `exposure_time` in 6"),
        ({"white_transparent": True}, {}, "`white_transparent`"),
        ({"exposure": 1}, {"exposure": 2}, "`exposure` in 6 view.*--refine exposure"),
        ({"time": 0}, {"time": 0.5}, "`time`"),
    ],
)
def test_unsupported_keys_are_named(tmp_path, top_keys, frame_keys, message):
    make_capture(
        tmp_path,
        write_transforms,
        rolling_shutter=[0, 0, 0],
        exposure=3,
        aabb_scale=16,
        black_transparent=False,
    )
    read_capture(tmp_path)
    with edit_transforms(tmp_path) as meta:
        meta["frames"][0] |= frame_keys
        meta |= top_keys
    with pytest.warns(UserWarning, match=message):
        read_capture(tmp_path)


def test_a_moving_camera_has_the_pose_at_which_it_starts(tmp_path):
    with edit_transforms(make_capture(tmp_path, write_transforms)) as meta:
        frame = meta["frames"][0]
        frame |= {
            "transform_matrix_start": frame.pop("transform_matrix"),
            "transform_matrix_end": np.eye(4).tolist(),
        }
    with pytest.warns(UserWarning, match="`transform_matrix_end` in 1 view"):
        assert_allclose(read_capture(tmp_path).images[0].viewmat, VIEWMATS[0], atol=1e-12)


@pytest.mark.parametrize(
    ("write", "names", "message"),
    [
        (
            write_colmap_binary,
            ["images/x.png", "images/y.png", "images/b.depth.png"],
            r"no pose for 2 photo.*x\.png",
        ),
        (write_transforms, ["images/b.png.alpha.png", "images/rays_b.dat"], "ignored 2 separate file"),
        (write_colmap_binary, ["transforms.json"], "read its COLMAP model, and left out 1 more"),
        (write_transforms, ["transforms_old.json"], r"left out 1 more.*transforms_old\.json"),
    ],
)
def test_files_that_are_left_out_are_counted(tmp_path, write, names, message):
    make_capture(tmp_path, write)
    for name in names:
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=message):
        assert len(read_capture(tmp_path).images) == 6


def test_an_unlisted_points_file_is_ignored_with_a_warning(tmp_path):
    (make_capture(tmp_path, write_transforms, ply_file_path=None) / "points.ply").rename(
        tmp_path / "points3d.ply"
    )
    with pytest.warns(UserWarning, match='add "ply_file_path": "points3d.ply" to transforms.json'):
        assert read_capture(tmp_path).points is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cameras.xml", '<?xml version="1.0"?><document><chunk>', "Metashape's camera XML"),
        ("poses.csv", "#name,x,y,alt,heading,pitch,roll,f,px,py", "ns-process-data realitycapture"),
        ("images/a.xmp", '<rdf:Description xcr:Version="3"', "RealityScan's XMP"),
        ("keyframes/corrected_cameras/1.json", "{}", "ns-process-data polycam"),
        ("metadata.json", json.dumps({"poses": []}), "ns-process-data record3d"),
        ("opensfm/reconstruction.json", "[]", "ns-process-data odm"),
        ("walk.vrs", "", "ns-process-data aria"),
        ("vio_config.yaml", "", "sai-cli process"),
        ("poses_bounds.npy", "", "LLFF"),
        ("bundle.out", "# Bundle file v0.3", "Bundler"),
    ],
)
def test_unsupported_formats_are_named(tmp_path, name, text, message):
    save_image(tmp_path / "images/a.jpg")
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    assert message in error_message(tmp_path)
    if "/" not in name:
        assert message in error_message(tmp_path / name)
    reject_unsupported_capture(make_capture(tmp_path))


def test_a_file_that_only_shares_a_suffix_is_not_taken_for_one(tmp_path):
    for name in ("a.xml", "a.csv", "a.xmp", "metadata.json", "slurm.out"):
        (tmp_path / name).write_text("x,y,z")
        reject_unsupported_capture(tmp_path / name)
    assert "sought a COLMAP model" in error_message(tmp_path)
    (tmp_path / "scan.zip").touch()
    assert "if scan.zip holds one, unpack it" in error_message(tmp_path)


@pytest.mark.parametrize("command", ["fit", "info"])
@pytest.mark.parametrize(("name", "message"), [("scan.ZIP", "unpack it"), ("scan.mov", "a video")])
def test_the_commands_name_an_archive_or_a_video(cli, cwd, command, name, message):
    (cwd / name).write_bytes(b"PK\3\4\0")
    outcome = cli(command, name)
    assert outcome.code == 2 and message in outcome.err


# Photos


@pytest.mark.parametrize("orientation", [6, 8])
def test_a_portrait_heic_fits_a_camera_of_either_shape(tmp_path, orientation):
    pillow_heif.register_heif_opener()
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(MASK).convert("RGB").save(tmp_path / "a.heic", exif=exif.tobytes(), quality=-1)
    upright = np.rot90(MASK, -1 if orientation == 6 else 1)
    mask, tall = save_image(tmp_path / "mask.png", upright), Intrinsics(SIZE[::-1], 60, 60, 24, 32)
    for intrinsics, want, up in [(PINHOLE, MASK, (orientation - 7, 0)), (tall, upright, (0, -1))]:
        photo = read_photo(make_posed_image(tmp_path / "a.heic", intrinsics, mask))
        assert_array_equal(photo.pixels[..., 1] > 127, want)
        assert_array_equal(photo.mask, want * 255)
        assert photo.up == up


def srgb(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)


def invert_tone_curve(encoded, curve):
    """The manual's inverse of the tone curve."""
    y = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return 2 * y / (1 - y + np.sqrt((1 - y) ** 2 + 4 * y / curve.white**2)) / curve.exposure


def linear_photos(folder, *images) -> tuple[list[Photo], ToneCurve]:
    posed_images = [
        make_posed_image(write_exr(folder / f"{index}.exr", pixels)) for index, pixels in enumerate(images)
    ]
    posed_images = assign_tone_curve(posed_images)
    return [read_photo(posed_image) for posed_image in posed_images], posed_images[0].tone_curve


def test_linear_photos_within_1_are_plain_srgb(tmp_path):
    (photo,), curve = linear_photos(tmp_path, linear := noise() / 300)
    assert curve == ToneCurve(1, 1)
    assert_allclose(photo.pixels, 255 * srgb(linear), atol=0.51)


@pytest.mark.parametrize("scale", [1e-3, 8, 5e4])
def test_linear_photos_share_a_curve_that_keeps_their_range(tmp_path, scale):
    linear = scale * (0.1 + noise() / 255)
    photos, curve = linear_photos(tmp_path, linear, linear / 2)
    for photo, want in zip(photos, (linear, linear / 2), strict=True):
        assert_allclose(invert_tone_curve(photo.pixels / 255, curve), want, rtol=0.03)
        assert not any(photo.dropped.values())


def test_a_sun_does_not_darken_the_rest(tmp_path):
    linear = np.full((48, 64, 3), 0.18)
    linear[0, :3] = [[3], [30], [3e4]]
    (photo,), _ = linear_photos(tmp_path, linear)
    assert 100 < photo.pixels[9, 9, 0] < 120
    assert 200 < photo.pixels[0, 0, 0] < photo.pixels[0, 1, 0] < photo.pixels[0, 2, 0] == 255


@given(bright=st.floats(0, 1e30), peak=st.floats(1, 1e6))
def test_any_tone_curve_is_monotonic_and_at_most_1(bright, peak):
    curve = ToneCurve.from_ranges([(bright, bright * peak)])
    values = curve.encode(np.linspace(0, bright * peak, 50).astype(np.float32))
    assert values[0] == 0 and (np.diff(values) > -1e-6).all() and values[-1] < 1 + 1e-5


def test_an_exrs_alpha_emission_and_invalid_values(tmp_path):
    pixels = np.full((48, 64, 4), (0.1, 0.1, 0.1, 0.5))
    pixels[0], pixels[1, :, 0], pixels[2:4, :, 1] = (0.2, 0, 0, 0), np.nan, -0.3
    (photo,), _ = linear_photos(tmp_path, pixels)
    value = 255 * srgb(np.float64(0.2))
    assert_allclose(photo.pixels[9, 0], [value / 2] * 3 + [127.5], atol=1)
    assert_allclose(photo.pixels[0, 0], [value, 0, 0, value], atol=1)
    assert_array_equal(photo.mask[:3, 0], [255, 0, 255])
    assert sorted(photo.dropped.values()) == pytest.approx([1 / 48, 2 / 48])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "alpha.png"])
@pytest.mark.parametrize("max_side", [None, 32])
def test_display_p3_photos_are_converted_to_srgb(tmp_path, name, max_side):
    pixels = np.full((48, 64, 4), (200, 100, 80, 255), np.uint8)
    pixels[:, 48:, :3], pixels[-1, -1, 3] = (0, 255, 0), 0
    path = save_image(tmp_path / name, pixels if "alpha" in name else pixels[..., :3], icc_profile=DISPLAY_P3)
    photo = read_photo(make_posed_image(path), max_side)
    p3_to_srgb = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
    want = 255 * srgb(p3_to_srgb @ invert_tone_curve(np.array([200, 100, 80]) / 255, ToneCurve()))
    assert_allclose(photo.pixels[5, 5, :3], want, atol=1.5)
    assert list(photo.dropped.values()) == pytest.approx([0.25], abs=0.04)
