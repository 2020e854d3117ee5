"""`export_splats`, and the functions of `utils`."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from renderkit.compat.gsplat import export_splats, utils
from renderkit.io.splats import read_splats
from tests.compat.gsplat_training import make_params
from tests.reference.gaussians3d import quat_to_rotmat

FILES = {"ply": "a.ply", "splat": "a.splat", "ply_compressed": "a.compressed.ply"}
SH_C0 = 0.5 / math.sqrt(math.pi)


def tame_params(count, device="cpu", **shapes):
    """Parameters that no format clips or drops."""
    return {
        key: param.clamp(-1.5, 1.5) if key != "scales" else param
        for key, param in make_params(count, device, **shapes).items()
    }


@pytest.mark.filterwarnings("ignore:.*drops the spherical harmonics")
@pytest.mark.parametrize("rest", [0, 15])
@pytest.mark.parametrize("format", FILES)
def test_each_format_reads_back(cwd, device, format, rest):
    params = tame_params(300, device, shN=(rest, 3))
    assert export_splats(**params, format=format, save_to=FILES[format]) == Path(FILES[format]).read_bytes()
    params = {key: param.detach().cpu() for key, param in params.items()}
    read = {key: torch.from_numpy(array) for key, array in read_splats(Path(FILES[format])).arrays().items()}
    order = torch.cdist(params["means"], read["means"]).argmin(1)
    pairs = [
        (read["means"], params["means"]),
        (read["scales"].log(), params["scales"]),
        (quat_to_rotmat(read["quats"]), quat_to_rotmat(params["quats"])),
        (read["opacities"], params["opacities"].sigmoid()),
        (read["colors"], 0.5 + SH_C0 * params["sh0"][:, 0]),
        (read["harmonics"], params["shN"][:, : 0 if format == "splat" else None]),
    ]
    for got, want in pairs:
        assert_close(got[order], want, rtol=0, atol=1e-5 if format == "ply" else 0.025)


@pytest.mark.parametrize("format", FILES)
def test_no_gaussians_and_bad_ones(format):
    params = {key: param.detach() for key, param in tame_params(3, shN=(0, 3)).items()}
    params["means"][0, 1], params["opacities"][2] = math.nan, math.inf
    for rows, kept in ((slice(3), slice(1, 2)), (slice(0, 3, 2), slice(0))):
        with pytest.warns(UserWarning, match="leaving out 2 Gaussian"):
            data = export_splats(**{key: array[rows] for key, array in params.items()}, format=format)
        assert data == export_splats(**{key: array[kept] for key, array in params.items()}, format=format)


def test_what_a_format_loses_is_counted():
    params = tame_params(5)
    with pytest.warns(UserWarning, match="drops the spherical harmonics of 5 splat"):
        export_splats(**params, format="splat")
    with pytest.warns(UserWarning, match=r"clips harmonics to \[-4, 4\] in 5 splat"):
        export_splats(**params | {"shN": params["shN"] + 9}, format="ply_compressed")


def test_degree_4_is_written_whole():
    for format in ("ply", "ply_compressed"):
        assert b"f_rest_71\n" in export_splats(**tame_params(2, shN=(24, 3)), format=format)


def test_bad_arguments_leave_the_file(cwd):
    Path("a.ply").write_bytes(b"old")
    for change, message in (
        ({"format": "spz"}, "format: expected one of ply, splat, ply_compressed"),
        ({"sh0": torch.zeros(4, 3)}, r"sh0: expected shape \(N, 1, 3\)"),
        ({"quats": torch.zeros(3, 4)}, "quats: expected 4 rows to match means"),
        ({"shN": torch.zeros(4, 5, 3), "format": "ply_compressed"}, "needs whole SH degrees"),
    ):
        with pytest.raises(ValueError, match=message):
            export_splats(**tame_params(4) | change, save_to="a.ply")
    assert Path("a.ply").read_bytes() == b"old"


def test_save_ply(cwd, device):
    params, colors = make_params(9, device), torch.linspace(0, 1, 27).view(9, 3)
    utils.save_ply(params, "sh.ply")
    utils.save_ply(params, "rgb.ply", colors.to(device))
    assert_close(torch.from_numpy(read_splats(Path("sh.ply")).harmonics), params["shN"].detach().cpu())
    assert_close(torch.from_numpy(read_splats(Path("rgb.ply")).colors), colors)


@pytest.mark.parametrize("z_depth", [True, False])
def test_a_planes_depths_give_its_points_and_normal(device, z_depth):
    rotation = quat_to_rotmat(torch.tensor([[3.0, 1, -2, 0.5]]).double())[0]
    pose, normal = torch.eye(4).double(), torch.tensor([0.6, 0, -0.8]).double()
    pose[:3, :3], pose[:3, 3] = rotation, torch.tensor([1, 2, 3])
    K = torch.tensor([[9.0, 0, 2], [0, 7, 3], [0, 0, 1]]).double()
    rays = (
        torch.tensor([[[x + 0.5, y + 0.5, 1] for x in range(6)] for y in range(4)]).double() @ K.inverse().T
    )
    points = rays * (-2 / (rays @ normal))[..., None]
    depths = points[..., 2:] if z_depth else points.norm(dim=-1, keepdim=True)
    arguments = [torch.stack([array, array]).to(device) for array in (depths, pose, K)]
    assert_close(utils.depth_to_points(*arguments, z_depth)[1].cpu(), points @ rotation.T + pose[:3, 3])
    want = torch.zeros_like(points)
    want[1:-1, 1:-1] = rotation @ normal
    assert_close(utils.depth_to_normal(*arguments, z_depth)[1].cpu(), want)
    depths = arguments.pop(0).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda depths: utils.depth_to_normal(depths, *arguments, z_depth), depths, fast_mode=True
    )


def test_small_functions(device):
    quats = torch.nn.functional.normalize(make_params(6)["quats"].detach().double())
    got = utils.normalized_quat_to_rotmat(quats.view(2, 3, 4).to(device))
    assert_close(got.cpu(), quat_to_rotmat(quats).view(2, 3, 3, 3))
    values = torch.tensor([1 - math.e, 0, math.e**2 - 1], device=device)
    assert utils.log_transform(values).tolist() == pytest.approx([-1, 0, 2])
    assert_close(utils.inverse_log_transform(utils.log_transform(values)), values)
    matrix = utils.get_projection_matrix(1, 5, math.pi / 2, 2 * math.atan(0.5), device)
    corners = torch.tensor([[1, 0.5, 1, 1], [-5, -2.5, 5, 1]]) @ matrix.cpu().T
    assert_close(corners[:, :3] / corners[:, 3:], torch.tensor([[1.0, 1, 0], [-1, -1, 1]]))
