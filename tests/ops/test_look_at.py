"""`Camera.look_at`, against hand-computed projections and the cameras of scene files."""

import numpy as np
import pytest
import torch

import renderkit
from renderkit.ops import Camera

SIZE = {"width": 48, "height": 32}


def project(camera, point):
    x, y, z = camera.K @ (camera.viewmat @ camera.viewmat.new_tensor([*point, 1]))[:3]
    return [float(x / z), float(y / z)]


def test_the_target_is_central_and_the_fov_is_vertical():
    camera = Camera.look_at([0, 0, 2], [0, 0, 0], fov=90, **SIZE)
    assert project(camera, [0, 0, 0]) == pytest.approx([24, 16])
    assert project(camera, [0, 2, 0]) == pytest.approx([24, 0])
    assert project(camera, [3, 0, 0]) == pytest.approx([48, 16])


@pytest.mark.parametrize(
    "lens", [{}, {"fov": 70}, {"model": "fisheye", "fov": 180}, {"model": "ortho", "height": 3}]
)
def test_it_gives_the_image_of_a_scenes_camera(device, lens):
    rng = np.random.default_rng(0)
    poses = [(3 * rng.normal(size=3), rng.normal(size=3) / 9, rng.normal(size=3)) for _ in range(3)]
    poses += [([0, 3, 0], [0, 0, 0], "y"), ([0, 0, 3], [0, 0, 0], "-Z"), ([3, 0, 0], [0, 0, 0], "x")]
    options = {key.replace("height", "ortho_height"): value for key, value in lens.items()}
    objects = {kind: {"type": kind, "random": {"count": 20}} for kind in ("gaussians3d", "points")}
    for position, target, up in poses:
        block = {"position": position, "look_at": target, "up": up, **lens}
        scene = renderkit.load(
            {"image": {"size": [48, 32]}, "camera": block, "objects": objects}, device=device
        )
        frame = scene.render(camera=Camera.look_at(position, target, up, **SIZE, **options))
        assert frame.alpha.any()
        torch.testing.assert_close(frame, scene.render())


def test_a_batch_is_its_cameras(device):
    positions = torch.randn(3, 3, generator=torch.Generator().manual_seed(0)).to(device)
    batch = Camera.look_at(positions, np.zeros(3), fov=[30, 40, 50], **SIZE)
    assert batch.viewmat.device == batch.K.device == positions.device
    assert batch.viewmat.dtype == batch.K.dtype == torch.float32
    for index, fov in enumerate([30, 40, 50]):
        single = Camera.look_at(positions[index], [0, 0, 0], fov=fov, **SIZE)
        torch.testing.assert_close((batch.viewmat[index], batch.K[index]), single[:2])


@pytest.mark.parametrize(
    ("model", "key"), [("pinhole", "fov"), ("fisheye", "fov"), ("ortho", "ortho_height")]
)
def test_gradients_match_finite_differences(device, model, key):
    def matrices(x, target, up, extent):
        return Camera.look_at([x, 1, 2], target, up, model=model, **{key: extent}, **SIZE)[:2]

    values = 0.7, [0.1, 0.2, 0.3], [0.2, 1.0, 0.1], 40.0
    inputs = [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in values]
    assert torch.autograd.gradcheck(matrices, inputs)


def test_looking_along_up_has_finite_gradients(device):
    position, up = (torch.tensor([0.0, 0, 2], device=device, requires_grad=True) for _ in range(2))
    Camera.look_at(position, [0, 0, 0], up, **SIZE).viewmat.sum().backward()
    assert position.grad.isfinite().all() and up.grad.isfinite().all()


def test_lists_keep_map_coordinates():
    camera = Camera.look_at([5e6 + 0.01, 0, 1], [5e6 + 0.01, 0, 0], **SIZE)
    assert project(camera, [5e6 + 0.01, 0, 0]) == pytest.approx([24, 16])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": [[0, 0, 0], [0, 0, 2]]}, "are the same point"),
        ({"target": [0, 0]}, r"target: expected shape \(3,\) or \(B, 3\), got shape \(2,\)"),
        ({"target": "origin"}, "target: expected numbers"),
        ({"position": [0, np.nan, 1]}, "position: holds a NaN"),
        ({"up": [0, 0, 0]}, "up: .* no direction"),
        ({"up": "north"}, "up: expected .* got 'north'"),
        ({"up": np.eye(3), "fov": [30, 40]}, "3 for up and 2 for fov"),
        ({"fov": 0}, "fov: expected 0.001 to 180"),
        ({"fov": 180}, "fov: a pinhole's is under 180"),
        ({"model": "ortho"}, "needs an `ortho_height`"),
        ({"model": "ortho", "ortho_height": 1, "fov": 40}, "has no `fov`"),
        ({"model": "ortho", "ortho_height": -1}, "ortho_height: must be greater than 0"),
        ({"ortho_height": 1}, "ortho_height: is for model='ortho'"),
        ({"model": "fishy"}, "model: unknown camera model"),
        ({"width": 0}, "width: "),
    ],
)
def test_errors_name_the_argument(options, message):
    with pytest.raises(ValueError, match=message):
        Camera.look_at(**{"position": [0, 0, 2], "target": [0, 0, 0], **SIZE, **options})
