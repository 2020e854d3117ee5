"""A pair of each of PyTorch3D's cameras, and their projections written out by hand."""

import math
from functools import partial

import torch

from renderkit.compat import pytorch3d as p3d

_FOCAL = 1 / math.tan(math.radians(25))
_SCREEN = {"principal_point": ((33, 16),), "in_ndc": False, "image_size": ((40, 60),)}

# The class with its arguments, and the focal lengths and the principal point in NDC that those mean.
CAMERAS = {
    "fov perspective": (partial(p3d.FoVPerspectiveCameras, 1, 9, 1.25, 50), (_FOCAL / 1.25, _FOCAL), (0, 0)),
    "fov orthographic": (
        partial(p3d.FoVOrthographicCameras, 1, 9, 0.6, -1, 1.5, -0.5, ((1.5, 1, 1),)),
        (1.5, 1.25),
        (-0.5, 0.25),
    ),
    "perspective": (partial(p3d.PerspectiveCameras, ((3, 2.5),), ((0.1, -0.2),)), (3, 2.5), (0.1, -0.2)),
    "orthographic": (partial(p3d.OrthographicCameras, 1.2, ((0.1, -0.2),)), (1.2, 1.2), (0.1, -0.2)),
    "screen perspective": (partial(p3d.PerspectiveCameras, ((60, 50),), **_SCREEN), (3, 2.5), (-0.15, 0.2)),
    "screen orthographic": (partial(p3d.OrthographicCameras, 24, **_SCREEN), (1.2, 1.2), (-0.15, 0.2)),
    "perspective by K": (
        partial(p3d.PerspectiveCameras, K=[[[3, 0, 0.1, 0], [0, 2.5, -0.2, 0], [0, 0, 0, 1], [0, 0, 1, 0]]]),
        (3, 2.5),
        (0.1, -0.2),
    ),
}


def poses():
    return p3d.look_at_view_transform([2.5, 3], [10, -35], [20, 130])


def make_camera(kind, device):
    R, T = poses()
    return CAMERAS[kind][0](R=R, T=T, device=device)


def reference_ndc(kind, points, R, T):
    """NDC x and y, and view space z."""
    focal, principal = (points.new_tensor(pair) for pair in CAMERAS[kind][1:])
    xy, z = (points @ R + T[..., None, :]).split(2, -1)
    return torch.cat([focal * (xy / z if "perspective" in kind else xy) + principal, z], -1)
