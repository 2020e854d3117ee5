"""PyTorch3D's cameras, against the formulas and the example of its notes on cameras."""

import pytest
import torch

from renderkit.compat.pytorch3d.renderer import cameras as p3d
from tests.agreement import assert_near
from tests.pytorch3d_cameras import CAMERAS, make_camera, reference_ndc

each_camera = pytest.mark.parametrize("kind", CAMERAS)
POINTS = torch.rand(2, 9, 3, generator=torch.Generator().manual_seed(0)) - 0.5


@each_camera
def test_projections(device, kind):
    cameras, points = make_camera(kind, device), POINTS.to(device)
    want = reference_ndc(kind, POINTS.double(), cameras.R.cpu().double(), cameras.T.cpu().double())
    assert_near(cameras.transform_points_ndc(points)[..., :2], want[..., :2], 1e-5)
    assert_near(cameras.get_world_to_view_transform().transform_points(points)[..., 2], want[..., 2], 1e-6)
    screen = cameras.transform_points_screen(points, image_size=(40, 60))
    if cameras.in_ndc():
        assert_near(screen[..., :2], torch.tensor([30, 20]) - 20 * want[..., :2], 1e-5)
    assert cameras.is_perspective() == ("perspective" in kind) and cameras.in_ndc() == ("screen" not in kind)


@each_camera
def test_unprojection_undoes_projection(device, kind):
    cameras, points = make_camera(kind, device), POINTS.to(device)
    view, projected = (
        cameras.get_world_to_view_transform().transform_points(points),
        cameras.transform_points(points),
    )
    xy_depth = torch.cat([projected[..., :2], view[..., 2:]], 2)
    assert_near(cameras.unproject_points(xy_depth), POINTS, 1e-5)
    assert_near(cameras.unproject_points(xy_depth, world_coordinates=False), view.cpu(), 1e-5)
    if "fov" in kind:
        assert_near(cameras.unproject_points(projected, scaled_depth_input=True), POINTS, 1e-4)
    else:
        xy_depth[..., :2] = cameras.transform_points_ndc(points)[..., :2]
        assert_near(cameras.unproject_points(xy_depth, from_ndc=True), POINTS, 1e-5)


def test_projected_depths():
    points = torch.tensor([[0.0, 0, 2], [0, 0, 10]])
    for cameras, want in [
        (p3d.FoVPerspectiveCameras(2, 10), [0, 1]),
        (p3d.FoVOrthographicCameras(2, 10), [0, 1]),
        (p3d.PerspectiveCameras(), [0.5, 0.1]),
        (p3d.OrthographicCameras(), [2, 10]),
    ]:
        assert_near(cameras.transform_points(points)[:, 2], want, 1e-6)


def test_a_camera_in_screen_space_equals_its_form_in_ndc():
    screen = p3d.PerspectiveCameras((76.8,), ((115.2, 32),), in_ndc=False, image_size=((128, 256),))
    ndc, points = p3d.PerspectiveCameras((1.2,), ((0.2, 0.5),)), POINTS[0] + torch.tensor([0, 0, 2])
    assert_near(screen.transform_points_ndc(points), ndc.transform_points(points), 1e-6)
    assert_near(screen.transform_points_screen(torch.tensor([[0.0, 0, 1]]))[0, :2], [115.2, 32], 1e-6)


def test_look_at(device):
    R, T = p3d.look_at_view_transform(2.7, device=device)
    assert_near(R, [[[-1, 0, 0], [0, 1, 0], [0, 0, -1]]], 0)
    assert_near(T, [[0, 0, 2.7]], 1e-6)
    at = torch.tensor([[1.0, 2, 3]])
    R, T = p3d.look_at_view_transform(2, [0, 30], torch.tensor([90, 180]), at=at, device=device)
    cameras, eyes = (
        p3d.FoVPerspectiveCameras(R=R, T=T, device=device),
        at + torch.tensor([[2, 0, 0], [0, 1, -(3**0.5)]]),
    )
    assert_near(cameras.get_camera_center(), eyes, 1e-6)
    assert_near(
        cameras.get_world_to_view_transform().transform_points(at.to(device)), [[[0, 0, 2]]] * 2, 1e-6
    )
    assert (R[:, 1, 0].abs() < 1e-6).all() and (R[:, 1, 1] > 0).all()  # level, and upright
    torch.testing.assert_close(p3d.look_at_view_transform(eye=eyes, at=at, device=device), (R, T))
    in_radians = p3d.look_at_view_transform(
        2, [0, torch.pi / 6], [torch.pi / 2, torch.pi], False, at=at, device=device
    )
    torch.testing.assert_close(in_radians, (R, T))


@pytest.mark.parametrize("options", [{"elev": 90}, {"elev": -90}, {"eye": ((0, 1, 0),)}])
def test_looking_along_up_still_gives_a_rotation(options):
    R, T = p3d.look_at_view_transform(**options)
    assert_near(R[0] @ R[0].T, torch.eye(3), 1e-6)
    assert_near(torch.cat([T[0], R.det()]), [0, 0, 1, 1], 1e-6)


def test_gradients_reach_the_angles_and_the_numbers_in_a_list():
    values = torch.tensor([20.0, 40, 1.5], requires_grad=True)

    def project(elev, azim, focal):
        R, T = p3d.look_at_view_transform(3, elev, azim)
        return p3d.PerspectiveCameras(((focal, 2.0),), R=R, T=T).transform_points(POINTS[0]).square().sum()

    project(*values).backward()
    with torch.no_grad():
        steps = [(project(*values + step) - project(*values - step)) / 0.5 for step in 0.25 * torch.eye(3)]
    torch.testing.assert_close(values.grad, torch.stack(steps), rtol=1e-2, atol=0)


@each_camera
def test_selecting_copying_and_moving(device, kind):
    cameras = make_camera(kind, "cpu")
    want = cameras.transform_points_ndc(POINTS)
    cameras.clone().T.zero_()
    assert len(cameras) == 2 and type(cameras[1]) is type(cameras)
    assert torch.equal(cameras[1].transform_points_ndc(POINTS[1]), want[1])
    torch.nn.ModuleList([cameras]).to(device)
    assert cameras.device.type == cameras.R.device.type == device
    assert_near(cameras.transform_points_ndc(POINTS.to(device)), want, 1e-5)


def test_transforms():
    stretch = p3d.OrthographicCameras(((2, 4),)).get_projection_transform()
    assert stretch.transform_normals(torch.ones(1, 3)).tolist() == [[0.5, 0.25, 1]]
    assert torch.equal(stretch.compose(stretch.inverse()).get_matrix(), torch.eye(4)[None])
    in_plane = torch.tensor([[1.0, 1, 0], [1, 1, -0.1]])
    assert p3d.PerspectiveCameras().transform_points(in_plane, eps=0.5)[:, 0].tolist() == [2, -2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p3d.PerspectiveCameras(R=torch.eye(4)), r"R: expected shape \(N, 3, 3\)"),
        (lambda: p3d.FoVPerspectiveCameras(fov=[1, 2], T=torch.ones(3, 3)), "got 2 for fov, 3 for T"),
        (
            lambda: p3d.PerspectiveCameras(in_ndc=False).transform_points_ndc(POINTS),
            "image_size: screen space",
        ),
        (
            lambda: p3d.PerspectiveCameras([1, 2, 3]).transform_points(POINTS),
            "2 for points, 3 for transforms",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
