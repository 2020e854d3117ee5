"""Seeded scenes of MVP's boxes, as named tensors."""

import torch

from renderkit import ops
from tests.frames import RAYS
from tests.reference import mvp as reference

STEP = 0.04
POSES = ("positions", "rotations", "inverse_scales")


def random_rotations(count, generator):
    axes = torch.randn(count, 3, 3, generator=generator)
    return torch.linalg.matrix_exp(axes - axes.mT)


def random_boxes(
    count,
    width=16,
    height=12,
    *,
    seed=0,
    size=0.3,
    spread=0.6,
    density=4.0,
    grid=(3, 4, 5),
    warp=None,
    model="pinhole",
):
    """Random boxes and a camera, which is off-centre and has pixels that are not square."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(*shape, generator=generator)

    viewmat = torch.eye(4)
    viewmat[:3, :3], viewmat[:3, 3] = random_rotations(1, generator)[0], torch.tensor([0.1, -0.05, 3.0])
    focal = max(width, height) * (0.55 if model == "ortho" else 1.6)
    tensors = {
        "positions": spread * (2 * uniform(count, 3) - 1),
        "rotations": random_rotations(count, generator),
        "inverse_scales": 1 / (size * (0.5 + uniform(count, 3))),
        "template": uniform(count, *grid, 4) * torch.tensor([1, 1, 1, 2 * density]),
        "viewmat": viewmat,
        "K": torch.tensor([[focal, 0, 0.47 * width], [0, 1.1 * focal, 0.54 * height], [0, 0, 1]]),
    }
    if warp:
        lattice = torch.stack(
            torch.meshgrid([torch.linspace(-1, 1, side) for side in warp], indexing="ij")[::-1], -1
        )
        tensors["warp"] = lattice + 0.3 * torch.randn(count, *warp, 3, generator=generator)
    return tensors


def with_rays(tensors, width=16, height=12):
    """The same scene, with the camera replaced by its rays."""
    rays = reference.camera_rays(tensors["viewmat"].double(), tensors["K"].double(), width, height)
    scene = {name: value for name, value in tensors.items() if name not in ("viewmat", "K")}
    return scene | {name: array.float() for name, array in zip(RAYS, rays, strict=True)}


def render(tensors, width, height, step=STEP, model="pinhole", **options):
    if "origins" in tensors:
        camera_or_rays = ops.Rays(*(tensors[name] for name in RAYS))
    else:
        camera_or_rays = ops.Camera(tensors["viewmat"], tensors["K"], width, height, model)
        options = {"volume_radius": 1.0} | options
    return ops.mvp(
        *(tensors[name] for name in POSES),
        tensors["template"],
        camera_or_rays,
        step,
        tensors.get("warp"),
        **options,
    )


def to_device(tensors, device):
    return {name: tensor.to(device) for name, tensor in tensors.items()}
