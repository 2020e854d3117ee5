"""The stages of meshing, on exact depth maps."""

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from renderkit.geometry.directions import fibonacci_sphere
from renderkit.io.meshes import Mesh
from renderkit.ops.native import to_dlpack
from renderkit.reconstruct.backdrop import backdrop_mask, find_backdrop
from renderkit.reconstruct.mesh import cleanup
from renderkit.reconstruct.mesh.depth_maps import DepthMap
from renderkit.reconstruct.mesh.tsdf import BRICK_CELLS, TSDF, find_bricks
from tests import captures
from tests.agreement import assert_near
from tests.capture_files import look_at
from tests.frames import CAMERA_MODELS
from tests.reference import surfaces

EVERYWHERE = np.array([[-np.inf] * 3, [np.inf] * 3])


def ball_map(eye, device="cpu", model="pinhole", center=(0, 0, 0), size=(72, 60)):
    """The depth map of a ball of radius 1, with random colours."""
    focal = size[1] * (0.4 if model == "ortho" else 1)
    camera = captures.camera(
        look_at(np.add(eye, center), center),
        (focal, 1.1 * focal, 0.48 * size[0], 0.53 * size[1]),
        size,
        model,
    )
    origins, directions = surfaces.rays(camera.K.double(), *size, model)
    offsets, lengths = origins - torch.tensor([0, 0, np.linalg.norm(eye)]), directions.norm(dim=2)
    along = -(offsets * directions).sum(2) / lengths
    cosines = (along**2 - offsets.square().sum(2) + 1).clamp(min=0).sqrt()
    depth = ((along - cosines) / lengths).where(cosines > 0.2, 0).float()
    color = torch.randint(
        256, (*depth.shape, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    normal = (
        (127 * torch.nn.functional.normalize(offsets + depth[..., None] * directions, dim=2))
        .round()
        .to(torch.int8)
    )
    camera = camera._replace(viewmat=camera.viewmat.to(device), K=camera.K.to(device))
    return DepthMap(camera, depth.to(device), normal.to(device), color.to(device))


def fuse(maps, voxel_size):
    bricks = find_bricks((one.points(1) for one in maps), EVERYWHERE, voxel_size, 10**6)
    field = TSDF.empty(bricks, voxel_size, 6 * voxel_size)
    for one in maps:
        field.integrate(one)
    return field


def assert_nearly_all_near(got, want):
    """A point that projects onto a pixel's border may take either pixel in float32."""
    is_near = (got.cpu() - want).abs().amax(1) < 2e-4
    assert is_near.float().mean() > 0.999 and want.any(1).float().mean() > 0.1


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_fusion_matches_the_reference(device, model):
    maps = [ball_map(eye, device, model) for eye in ((3, 0.2, 0.5), (1, 2.7, -0.4))]
    field = fuse(maps, 0.043)
    within = torch.cartesian_prod(*[torch.arange(BRICK_CELLS + 1)] * 3)
    points = (field.bricks.cpu()[:, None] * BRICK_CELLS + within).flatten(0, 1).double() * field.voxel_size
    assert_nearly_all_near(
        field.voxels.flatten(0, 3)[:, :5], surfaces.integrate(points, maps, field.truncation)
    )


@pytest.mark.parametrize("model", CAMERA_MODELS)
def test_colours_match_the_reference(device, model):
    normals = torch.from_numpy(fibonacci_sphere(5000).T.copy())
    points, depth_map = (
        normals * torch.linspace(0.9, 1.1, 5000)[:, None],
        ball_map((3, 0.2, 0.5), device, model),
    )
    sums = torch.zeros(5000, 4, device=device)
    arrays = depth_map.color / 255, points.float().to(device), normals.float().to(device), sums
    depth_map.native(0.15).add_colors(*map(to_dlpack, arrays))
    assert_nearly_all_near(sums, surfaces.add_colors(points, normals, depth_map, 0.15))


def ball_mesh(device, voxel_size, center=(0, 0, 0)):
    maps = [ball_map(3 * eye, device, center=center) for eye in fibonacci_sphere(20).T]
    return fuse(maps, voxel_size).extract(0.1, lambda done: None)


@settings(max_examples=6)
@given(st.floats(0.02, 0.08), st.tuples(*[st.floats(-30, 30)] * 3))
def test_a_ball_is_watertight_across_bricks_and_faces_outward(device, voxel_size, center):
    mesh = cleanup.remove_islands(ball_mesh(device, voxel_size, center))[0]
    shape = trimesh.Trimesh(mesh.vertices - center, mesh.faces, process=False)
    assert shape.is_watertight and shape.is_winding_consistent and shape.euler_number == 2
    errors = np.linalg.norm(shape.vertices, axis=1) - 1
    assert shape.volume > 0 and abs(errors.mean()) < voxel_size / 4
    if 6 * voxel_size < 1 / 3:  # a curve that is tight against the truncation swells, as docs/kernels.md says
        assert shape.volume == pytest.approx(4 / 3 * np.pi, rel=0.02)
        assert np.abs(errors).max() < voxel_size / 2


def sheet_map(eye, thickness, device):
    """The depth map of a square sheet in the plane x = 0.013. A negative thickness crosses its sides."""
    camera = captures.camera(look_at(eye), (90, 90, 40, 40), (80, 80))
    rotation, side = camera.viewmat[:3, :3].double(), np.sign(eye[0])
    directions = surfaces.rays(camera.K.double(), 80, 80, "pinhole")[1] @ rotation
    depth = (0.013 + side * thickness / 2 - eye[0]) / directions[..., 0]
    depth = depth.where((torch.tensor(eye) + depth[..., None] * directions).abs().amax(2) < 1, 0).float()
    normal = (127 * side * rotation[:, 0]).round().to(torch.int8).expand(80, 80, 3).contiguous()
    camera = camera._replace(viewmat=camera.viewmat.to(device), K=camera.K.to(device))
    return DepthMap(camera, depth.to(device), normal.to(device), None)


@pytest.mark.parametrize("thickness", [-0.02, 0, 0.03, 0.1])
def test_a_thin_sheet_neither_vanishes_nor_swells(device, thickness):
    maps = [sheet_map((x, y, 0.3), thickness, device) for x in (-3, 3) for y in (-1, 0.2, 1.3)]
    field = fuse(maps, 0.03)
    within = torch.cartesian_prod(*[torch.arange(BRICK_CELLS + 1)] * 3)
    points = (field.bricks.cpu()[:, None] * BRICK_CELLS + within).flatten(0, 1).double() * field.voxel_size
    assert_nearly_all_near(
        field.voxels.flatten(0, 3)[:, :5], surfaces.integrate(points, maps, field.truncation)
    )
    mesh = cleanup.crop(field.extract(0.1, lambda done: None), np.array([[-1, -0.8, -0.8], [1, 0.8, 0.8]]))
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(2 * 1.56**2, rel=0.03)
    assert np.abs(mesh.vertices[:, 0] - 0.013) == pytest.approx(max(thickness, 0.06) / 2, abs=0.006)


def test_a_backdrop_is_the_flat_colour_that_reaches_the_border():
    image = torch.randint(20, 200, (30, 40, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    assert find_backdrop([image]) is None
    image[:10], image[15:20, 15:20], image[3, 3] = 255, 255, 252
    mask = backdrop_mask(image, find_backdrop([image]))
    assert mask[:10].all() and not mask[10:].any()


def test_memory_follows_the_surface():
    maps = [ball_map(3 * eye, size=(360, 300)) for eye in fibonacci_sphere(8).T]
    coarse, fine = (
        len(find_bricks((one.points(1) for one in maps), EVERYWHERE, size, 10**6)) for size in (0.02, 0.005)
    )
    assert 12 < fine / coarse < 20  # a volume's would be 64
    assert find_bricks((one.points(1) for one in maps), EVERYWHERE, 0.005, fine - 1) is None


def test_strided_points_lie_on_the_surface():
    for stride in (1, 2, 5):
        lengths = ball_map((3, 0.2, 0.5)).points(stride).norm(dim=1)
        assert_near(lengths, torch.ones_like(lengths), 1e-5)


def test_small_islands_go_and_a_second_object_stays():
    parts = [trimesh.creation.icosphere(level).apply_translation([3 * level, 0, 0]) for level in (4, 2, 0)]
    joined = trimesh.util.concatenate(parts)
    mesh, islands = cleanup.remove_islands(Mesh(joined.vertices, joined.faces))
    assert islands == 1 and len(mesh.faces) == 5120 + 320 and len(mesh.vertices) == 2562 + 162


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("faces", [200, 5000])
def test_decimation_reaches_its_count_and_keeps_the_shape_at_any_scale(scale, faces):
    ball = cleanup.remove_islands(ball_mesh("cpu", 0.03))[0]
    mesh = cleanup.decimate(Mesh(ball.vertices * scale, ball.faces), faces, 0.03 * scale)
    assert 0.95 * faces <= len(mesh.faces) <= faces
    assert trimesh.Trimesh(mesh.vertices / scale, mesh.faces).volume == pytest.approx(4 / 3 * np.pi, rel=0.06)
