"""The call of Pulsar, as PyTorch3D has it: `from renderkit.compat import pulsar` is the whole port."""

import math

import torch
from torch import Tensor, nn

from renderkit.geometry.rotations import rotation_6d_to_rotmat, rotvec_to_rotmat
from renderkit.ops import Camera
from renderkit.ops.checks import TensorChecker, check_float, check_image_side, check_int
from renderkit.ops.spheres import MAX_FAR, render_spheres
from renderkit.ops.unsorted_raster import MAX_SLOTS

__all__ = ["Renderer"]

_UNLIMITED = 2**32 - 1
# A `min_depth` of zero stands for the focal length plus this.
_SENSOR_EPS = 2e-6
# The camera vector's lengths, and how many of its numbers are the rotation.
_ROTATION_SIZES = {8: 3, 10: 3, 11: 6, 13: 6}
# In the op's details, the count of hits follows the three numbers that begin the forward info.
_HITS = 3


class Renderer(nn.Module):
    """Renders soft spheres through `renderkit.ops.spheres`.

    As in Pulsar, a pixel gives a gradient only to its `n_track` nearest hits, and a sphere's gradient is the
    mean over such pixels and not their sum. The camera and the background get their true gradients.
    """

    def __init__(
        self,
        width: int,
        height: int,
        max_num_balls: int,
        orthogonal_projection: bool = False,
        right_handed_system: bool = False,
        background_normalized_depth: float = 1e-6,
        n_channels: int = 3,
        n_track: int = 5,
    ) -> None:
        """Takes Pulsar's arguments. `max_num_balls` is ignored: there is no such limit."""
        super().__init__()
        self.width, self.height = check_image_side("width", width), check_image_side("height", height)
        self.orthogonal_projection, self.right_handed_system = orthogonal_projection, right_handed_system
        self.background_normalized_depth = check_float(
            "background_normalized_depth", background_normalized_depth, 0, 1
        )
        self.n_channels, self.n_track = n_channels, check_int("n_track", n_track, 1, MAX_SLOTS)
        # Unused, but in the state that users have saved.
        self.register_buffer("device_tracker", torch.zeros(1))

    def forward(
        self,
        vert_pos: Tensor,
        vert_col: Tensor,
        vert_rad: Tensor,
        cam_params: Tensor,
        gamma: float,
        max_depth: float,
        min_depth: float = 0.0,
        bg_col: Tensor | None = None,
        opacity: Tensor | None = None,
        percent_allowed_difference: float = 0.01,
        max_n_hits: int = _UNLIMITED,
        mode: int = 0,
        return_forward_info: bool = False,
        first_R_then_T: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns `([B,] H, W, C)`, or with `mode=1` the number of hits, `([B,] H, W, 1)`.

        `percent_allowed_difference` and `max_n_hits` let Pulsar skip spheres. Here every hit is blended.
        """
        checker, counts_hits = TensorChecker(), check_int("mode", mode, 0, 1) == 1
        arrays = (
            checker.check("vert_pos", vert_pos, ("N", 3)),
            checker.check("vert_rad", vert_rad, ("N",)),
            checker.check("vert_col", vert_col, ("N", self.n_channels)),
            None if opacity is None else checker.check("opacity", opacity, ("N",)),
            checker.check(
                "bg_col", [1] * self.n_channels if bg_col is None else bg_col, (self.n_channels,), move=True
            ),
        )
        near = self._focal_length(cam_params) + _SENSOR_EPS
        near = check_float("min_depth", min_depth, 0) or near
        far = check_float("max_depth", max_depth, near * (1 + _SENSOR_EPS), MAX_FAR)
        settings = self.background_normalized_depth, self.n_track, counts_hits or bool(return_forward_info)
        camera = self._camera(cam_params, first_R_then_T)
        image, _, _, rows, depths, details = render_spheres(arrays, camera, gamma, near, far, *settings)
        if counts_hits:
            image = details.detach()[..., _HITS:].contiguous()
        if not return_forward_info:
            return image
        nearest = torch.stack([rows.view(torch.float32), depths.detach()], -1).flatten(-2)
        return image, torch.cat([details.detach()[..., :_HITS], nearest], -1)

    @staticmethod
    def sphere_ids_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """The indices of each pixel's nearest hits, `(B, H, W, n_track)` even for one image; -1 pads."""
        batch = result_info[None] if result_info.ndim == 3 else result_info
        return batch[..., _HITS::2].contiguous().view(torch.int32)

    @staticmethod
    def depth_map_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """The distance along each pixel's ray to its nearest hit, or -1."""
        return result_info[..., _HITS + 1]

    def _camera(self, vector: Tensor, rotate_center: bool) -> Camera:
        """Converts Pulsar's camera vector to a `Camera`, differentiably."""
        vector, end = vector.double(), 3 + _ROTATION_SIZES[vector.shape[-1]]
        rotation = vector[..., 3:end]
        to_rotmat = rotation_6d_to_rotmat if rotation.shape[-1] == 6 else rotvec_to_rotmat
        center, to_world = vector[..., :3, None], to_rotmat(rotation)
        if rotate_center:
            center = to_world @ center
        signs = vector.new_tensor([[1], [-1], [-1 if self.right_handed_system else 1]])
        rotation = signs * to_world.mT
        viewmat = nn.functional.pad(torch.cat([rotation, -rotation @ center], -1), (0, 0, 0, 1))

        focal = (1 if self.orthogonal_projection else vector[..., end]) * self.width / vector[..., end + 1]
        zero = torch.zeros_like(focal)
        offsets = vector[..., end + 2 :].trunc().unbind(-1) or (zero, zero)
        cx, cy = self.width / 2 - offsets[0], self.height / 2 - offsets[1]
        intrinsics = torch.stack([focal, zero, cx, zero, focal, cy, zero, zero, zero + 1], -1)
        model = "ortho" if self.orthogonal_projection else "pinhole"
        return Camera(viewmat, intrinsics.unflatten(-1, (3, 3)), self.width, self.height, model)

    def _focal_length(self, vector: Tensor) -> float:
        """Validates the camera vector, which reads it back, and returns the batch's longest focal length."""
        if not isinstance(vector, Tensor):
            raise TypeError(f"cam_params: expected a torch.Tensor, got {type(vector).__name__}")
        if vector.ndim not in (1, 2) or vector.shape[-1] not in _ROTATION_SIZES:
            raise ValueError(f"cam_params: expected ([B,] 8, 10, 11 or 13), got shape {tuple(vector.shape)}")
        end = 3 + _ROTATION_SIZES[vector.shape[-1]]
        focals_and_sensors = vector.detach()[..., end : end + 2].reshape(-1, 2).tolist()
        for focal, sensor in focals_and_sensors:
            if not (0 < sensor < math.inf and (self.orthogonal_projection or 0 < focal < math.inf)):
                raise ValueError(
                    "cam_params: the focal length and the sensor's width must be positive, "
                    f"got {focal:g} and {sensor:g}"
                )
        return (
            0.0
            if self.orthogonal_projection
            else max((float(focal) for focal, _ in focals_and_sensors), default=0.0)
        )
