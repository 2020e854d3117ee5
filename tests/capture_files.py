"""Writers of the files of a capture. Photos are the caller's to write, under `folder / "images"`.

All take the photos' `names`, their OpenCV world-to-camera `viewmats`, a COLMAP camera `model` with its
`size` and `params`, and optionally `points` with `colors` from 0 to 255.
"""

import json
import struct

import numpy as np

from renderkit.io.clouds import Cloud, write_cloud
from renderkit.io.images import icc
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import SRGB_CURVE
from renderkit.io.images.writer import write_image

_P3_PRIMARIES = (0.68, 0.32), (0.265, 0.69), (0.15, 0.06)
DISPLAY_P3 = icc.write_matrix_profile("Display P3", icc.rgb_to_xyz(_P3_PRIMARIES, icc.D65), SRGB_CURVE)

MODELS = {
    "SIMPLE_PINHOLE": (0, "f cx cy"),
    "PINHOLE": (1, "fl_x fl_y cx cy"),
    "SIMPLE_RADIAL": (2, "f cx cy k1"),
    "RADIAL": (3, "f cx cy k1 k2"),
    "OPENCV": (4, "fl_x fl_y cx cy k1 k2 p1 p2"),
    "OPENCV_FISHEYE": (5, "fl_x fl_y cx cy k1 k2 k3 k4"),
    "FULL_OPENCV": (6, "fl_x fl_y cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
    "FOV": (7, "fl_x fl_y cx cy omega"),
    "SIMPLE_RADIAL_FISHEYE": (8, "f cx cy k1"),
    "RADIAL_FISHEYE": (9, "f cx cy k1 k2"),
    "THIN_PRISM_FISHEYE": (10, ""),
    "RAD_TAN_THIN_PRISM_FISHEYE": (11, ""),
    "SIMPLE_DIVISION": (12, ""),
    "DIVISION": (13, ""),
    "SIMPLE_FISHEYE": (14, "f cx cy"),
    "FISHEYE": (15, "fl_x fl_y cx cy"),
    "EUCM": (16, ""),
    "EQUIRECTANGULAR": (17, "w h"),
}


def look_at(eye, target=(0, 0, 0), up=(0, 0, 1)):
    forward = np.subtract(target, eye) / np.linalg.norm(np.subtract(target, eye))
    right = np.cross(forward, up) / np.linalg.norm(np.cross(forward, up))
    viewmat = np.eye(4)
    viewmat[:3, :3] = right, np.cross(forward, right), forward
    viewmat[:3, 3] = -viewmat[:3, :3] @ eye
    return viewmat


def _viewmat_to_colmap_pose(viewmat):
    """COLMAP's qw qx qy qz tx ty tz for a world-to-camera matrix."""
    viewmat = np.asarray(viewmat, float)
    r = viewmat[:3, :3]
    outer = np.empty((4, 4))  # 4 q qᵀ
    outer[0] = outer[:, 0] = 1 + r.trace(), r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]
    outer[1:, 1:] = r + r.T + (1 - r.trace()) * np.eye(3)
    quat = outer[outer.diagonal().argmax()]
    return [*(quat / np.linalg.norm(quat)).tolist(), *viewmat[:3, 3].tolist()]


def _point_rows(points, colors):
    points = np.reshape([] if points is None else points, (-1, 3)).astype(float)
    colors = np.full(points.shape, 128) if colors is None else np.asarray(colors, int)
    return [
        (3 * index + 1, *xyz, *rgb, 0.5)
        for index, (xyz, rgb) in enumerate(zip(points.tolist(), colors.tolist(), strict=True))
    ]


def write_colmap_binary(
    folder, names, viewmats, model, size, params, points=None, colors=None, at="sparse/0"
):
    """Writes a binary model. Ids have gaps, and keypoints and tracks differ in length, as in real ones."""
    cameras = [struct.pack(f"<IiQQ{len(params)}d", 7, MODELS[model][0], *size, *params)]
    images = [
        struct.pack("<I7dI", 2 * index + 1, *_viewmat_to_colmap_pose(viewmat), 7)
        + f"{name}\0".encode()
        + struct.pack("<Q", index % 6)
        + struct.pack("<ddq", 1.5, 2.5, -1) * (index % 6)
        for index, (name, viewmat) in enumerate(zip(names, viewmats, strict=True))
    ]
    rows = [
        struct.pack("<Q3d3BdQ", *row, index % 3) + struct.pack("<II", 1, 0) * (index % 3)
        for index, row in enumerate(_point_rows(points, colors))
    ]
    (folder / at).mkdir(parents=True, exist_ok=True)
    for name, records in {"cameras": cameras, "images": images, "points3D": rows}.items():
        (folder / at / f"{name}.bin").write_bytes(struct.pack("<Q", len(records)) + b"".join(records))
    return folder


def write_colmap_text(folder, names, viewmats, model, size, params, points=None, colors=None, at="sparse/0"):
    def line(*values):
        return " ".join(map(str, values)) + "\n"

    images = [
        line(2 * index + 1, *_viewmat_to_colmap_pose(viewmat), 7, name) + line(*[1.5, 2.5, -1] * (index % 6))
        for index, (name, viewmat) in enumerate(zip(names, viewmats, strict=True))
    ]
    rows = [line(*row, *[1, 0] * (index % 3)) for index, row in enumerate(_point_rows(points, colors))]
    (folder / at).mkdir(parents=True, exist_ok=True)
    for name, lines in {
        "cameras": [line(7, model, *size, *params)],
        "images": images,
        "points3D": rows,
    }.items():
        (folder / at / f"{name}.txt").write_text(f"# List of {name}\n" + "".join(lines), encoding="utf-8")
    return folder


def write_exr(path, premultiplied):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_image(path, ImageBuffer.from_premultiplied(np.asarray(premultiplied, np.float32), is_float=True))
    return path


def transform_matrix(viewmat):
    """The OpenGL camera-to-world matrix for an OpenCV world-to-camera one."""
    return (np.linalg.inv(viewmat) * [1, -1, -1, 1]).tolist()


def write_transforms(folder, names, viewmats, model, size, params, points=None, colors=None, **keys):
    """Writes a transforms.json in nerfstudio's dialect, with any further top-level `keys`."""
    meta = {"camera_model": model, "w": size[0], "h": size[1]}
    meta |= dict(zip(MODELS[model][1].split(), map(float, params), strict=True))
    if "f" in meta:
        meta["fl_x"] = meta["fl_y"] = meta.pop("f")
    meta["frames"] = [
        {"file_path": f"images/{name}", "transform_matrix": transform_matrix(viewmat)}
        for name, viewmat in zip(names, viewmats, strict=True)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    if points is not None:
        meta["ply_file_path"] = "points.ply"
        unit_colors = None if colors is None else np.divide(colors, 255, dtype=np.float32)
        write_cloud(folder / "points.ply", Cloud(np.asarray(points, float), unit_colors))
    (folder / "transforms.json").write_text(json.dumps(meta | keys, indent=2), encoding="utf-8")
    return folder
