import math

import numpy as np
import pytest
import torch

from renderkit.compat import pulsar
from tests.agreement import assert_near
from tests.frames import assert_gradients_agree, make_leaves
from tests.reference import unsorted_raster as reference
from tests.unsorted_raster import PRIMITIVE_NAMES, SPHERE_TOLERANCES

WIDTH, HEIGHT, FOCAL, SENSOR = 30, 22, 0.1, 0.09
SETTINGS = {"gamma": 0.2, "max_depth": 8.0, "min_depth": 0.5}


def call(renderer, tensors, vector, **options):
    return renderer(
        tensors["positions"], tensors["features"], tensors["radii"], vector, **SETTINGS | options,
        opacity=tensors["opacities"], bg_col=tensors.get("background"),
    )  # fmt: skip


def random_spheres(count=90):
    generator = torch.Generator().manual_seed(0)
    positions, radii, features, opacities = torch.rand(count, 8, generator=generator).split([3, 1, 3, 1], 1)
    arrays = 2 * positions - 1, 0.2 + 0.3 * radii[:, 0], features, 0.5 + 0.5 * opacities[:, 0]
    return dict(zip(PRIMITIVE_NAMES, arrays, strict=True)) | {"background": torch.tensor([0.1, 0.5, 0.9])}


def matrices(vector, right_handed=False, ortho=False, first_R_then_T=False):
    """The camera of a vector of 10 numbers, with its rotation by the matrix exponential."""
    x, y, z = vector[3:6]
    zero = 0 * x
    to_world = torch.linalg.matrix_exp(torch.stack([zero, -z, y, z, zero, -x, -y, x, zero]).view(3, 3))
    R = torch.diag(vector.new_tensor([1, -1, -1 if right_handed else 1])) @ to_world.T
    viewmat = torch.cat([R, -(R @ (to_world @ vector[:3] if first_R_then_T else vector[:3]))[:, None]], 1)
    focal = (1 if ortho else vector[6]) * WIDTH / vector[7]
    principal = [WIDTH / 2 - math.trunc(vector[8].item()), HEIGHT / 2 - math.trunc(vector[9].item())]
    K = focal * torch.diag(vector.new_tensor([1, 1, 0])) + torch.outer(
        vector.new_tensor([*principal, 1]), vector.new_tensor([0, 0, 1])
    )
    return {
        "viewmat": viewmat,
        "K": K,
        "model": "ortho" if ortho else "pinhole",
        "width": WIDTH,
        "height": HEIGHT,
    }


@pytest.mark.parametrize("name", ["soft", "medium", "sharp", "dots", "track"])
def test_conformance(device, shared, name):
    case = np.load(shared / "conformance" / f"spheres_{name}.npz")
    leaves = make_leaves(
        {key: torch.from_numpy(case[key]) for key in (*PRIMITIVE_NAMES, "background")}, device
    )
    (height, width, channels), (R, t), K = (
        case["image"].shape,
        np.split(case["viewmat"][:3], [3], 1),
        case["K"],
    )
    to_world = R.T * [1, -1, -1]
    vector = [
        *(-R.T @ t)[:, 0],
        *to_world[:2].flat,
        0.1,
        0.1 * width / K[0, 0],
        width / 2 - K[0, 2],
        height / 2 - K[1, 2],
    ]
    tracked = int(case["n_track"]) if "n_track" in case else 128
    renderer = pulsar.Renderer(
        width, height, 1000, False, True, float(case["background_depth"]), channels, tracked
    )
    arguments = renderer.to(device), leaves, torch.tensor(vector, dtype=torch.float32, device=device)
    options = {
        "gamma": float(case["gamma"]),
        "min_depth": float(case["near"]),
        "max_depth": float(case["far"]),
    }
    image, info = call(*arguments, **options, return_forward_info=True)
    image.backward(torch.from_numpy(case["grad_image"]).to(device))

    image_tolerance, gradient_tolerance = (2e-3, 5e-3) if name == "sharp" else SPHERE_TOLERANCES
    assert np.abs(image.detach().cpu().numpy() - case["image"]).max() <= image_tolerance
    rows = renderer.sphere_ids_from_result_info_nograd(info)[0].cpu().numpy()
    assert np.array_equal(rows[..., 0], case["nearest"])
    assert np.array_equal(np.bincount(rows[rows >= 0], minlength=len(case["radii"])), case["n_pixels"])
    assert (
        np.abs(renderer.depth_map_from_result_info_nograd(info).cpu().numpy() - case["depth"]).max() <= 1e-3
    )
    assert np.array_equal(call(*arguments, **options, mode=1).cpu()[..., 0], case["hits"])
    for key in PRIMITIVE_NAMES:
        known, sums = ~np.isnan(case[f"grad_{key}"]), (leaves[key].grad.cpu().numpy().T * case["n_pixels"]).T
        assert_near(sums[known], case[f"grad_{key}"][known], gradient_tolerance)


@pytest.mark.parametrize("tracked", [2, 11])
@pytest.mark.parametrize(
    ("vector", "options"),
    [
        ([0.2, 0.1, -4, 0, 0, 0, FOCAL, SENSOR, 0, 0], {}),
        ([0.9, 0.1, -4, 0.1, -0.2, 0.7, FOCAL, SENSOR, 3.9, -2.9], {}),
        ([0.9, 0.1, 4, 0.1, 0.2, 0.7, FOCAL, SENSOR, 0, 0], {"right_handed": True}),
        ([0, 0.1, -4, 1, 2, 0.7, FOCAL, SENSOR, 0, 0], {"first_R_then_T": True}),
        ([0.9, 0.1, -4, 0.1, -0.2, 0.7, 0, 3, 1, 0], {"ortho": True}),
    ],
)
def test_spheres_get_means_over_tracked_pixels_and_the_rest_true_gradients(device, vector, options, tracked):
    tensors = random_spheres() | {"vector": torch.tensor(vector)}
    leaves, exact = make_leaves(tensors, device), make_leaves(tensors, torch.float64)
    renderer = pulsar.Renderer(
        WIDTH, HEIGHT, 60, "ortho" in options, "right_handed" in options, n_track=tracked
    )
    image, info = call(
        renderer,
        leaves,
        leaves["vector"],
        first_R_then_T="first_R_then_T" in options,
        return_forward_info=True,
    )

    camera = matrices(exact["vector"], **options)
    arrays, planes = {name: exact[name] for name in random_spheres()}, {"near": 0.5, "far": 8.0}
    hit, _, z, _, stable = reference.sphere_hits(exact["positions"], exact["radii"], **camera, **planes)
    listed = hit & (z.where(hit, math.inf).argsort(-1).argsort(-1) < tracked)
    assert hit.sum(-1).max() > tracked
    grad_output = torch.randn(image.shape, generator=torch.Generator().manual_seed(1)) * stable[..., None]
    image.backward(grad_output.to(device))
    for names, limit in [(PRIMITIVE_NAMES, tracked), (("background", "vector"), None)]:
        want = reference.spheres(**arrays, **camera, **planes, gamma=0.2, n_track=limit)[0]
        assert_near(image.cpu()[stable], want[stable], SPHERE_TOLERANCES[0])
        sums = torch.autograd.grad(
            want, [exact[name] for name in names], grad_output.double(), retain_graph=True
        )
        for name, total in zip(names, sums, strict=True):
            expected = (total.t() / listed.sum((0, 1)).clamp(min=1)).t() if limit else total
            assert_gradients_agree({name: leaves[name].grad}, {name: expected}, SPHERE_TOLERANCES[1])
    assert info.shape == (HEIGHT, WIDTH, 3 + 2 * tracked) and not info.requires_grad


def test_the_forward_info(device):
    tensors = {
        "positions": [[0, 0, 2.0], [0, 0, 4]],
        "radii": [0.5, 0.5],
        "features": [[0.0] * 3] * 2,
        "opacities": [1.0, 1],
    }
    tensors = {name: torch.tensor(values, device=device) for name, values in tensors.items()}
    vector = torch.tensor([0, 0, 0, 0, 0, 0, 0.1, 0.2])
    image, info = call(pulsar.Renderer(5, 5, 2, n_track=3), tensors, vector, return_forward_info=True)
    first, second = ((8 - z) / 7.5 / 0.2 for z in (1.5, 3.5))
    total = 1 + math.exp(second - first) + math.exp(-first)
    assert info[2, 2, [0, 1, 2, 4, 6, 8]].tolist() == pytest.approx(
        [first, total, 3.5, 1.5, 3.5, -1], rel=1e-5
    )
    assert pulsar.Renderer.sphere_ids_from_result_info_nograd(info)[0, 2, 2].tolist() == [0, 1, -1]
    assert image[0, 0].tolist() == [1, 1, 1]


def test_each_scene_of_a_batch_has_its_own_opacities_and_camera(device):
    one = {name: tensor.to(device) for name, tensor in random_spheres().items() if name != "background"}
    other = one | {"opacities": one["opacities"] / 2}
    vectors = torch.tensor([[x, 0, -4, 1, 0, 0, 0.2, 3, 0, FOCAL, SENSOR] for x in (0, 0.5)], device=device)
    renderer = pulsar.Renderer(WIDTH, HEIGHT, 60)
    both = call(renderer, {name: torch.stack([one[name], other[name]]) for name in one}, vectors)
    assert torch.equal(
        both, torch.stack([call(renderer, one, vectors[0]), call(renderer, other, vectors[1])])
    )


def test_a_min_depth_of_zero_is_just_past_the_sensor():
    tensors, vector = random_spheres(), torch.tensor([0, 0, -4, 0, 0, 0, 3, 3.0])
    default, stated = (
        call(pulsar.Renderer(9, 9, 60), tensors, vector, min_depth=near) for near in (0, 3 + 2e-6)
    )
    assert torch.equal(default, stated) and (default != default[0, 0]).any()


def test_a_state_saved_with_pulsar_loads():
    assert not any(pulsar.Renderer(8, 8, 4).load_state_dict({"device_tracker": torch.zeros(1)}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.ones(4, 2)}, r"vert_col: expected shape \(N, 3\)"),
        ({"radii": torch.ones(3)}, "vert_rad: expected 4 rows to match vert_pos"),
        ({"background": torch.ones(4)}, "bg_col: expected shape"),
        ({"vector": torch.ones(9)}, "cam_params: expected"),
        ({"vector": torch.zeros(8)}, "cam_params: the focal length and the sensor's width must be positive"),
        ({"vector": torch.full((8,), math.nan)}, "cam_params: the focal length"),
        ({"mode": 2}, "mode: "),
        ({"max_depth": 0.5}, "max_depth: expected a number from 0.5"),
    ],
)
def test_a_wrong_argument_is_named_as_the_caller_knows_it(change, message):
    given = random_spheres(4) | {"vector": torch.ones(8)} | change
    tensors = {name: given.pop(name) for name in random_spheres(4)}
    with pytest.raises(ValueError, match=message):
        call(pulsar.Renderer(8, 8, 4), tensors, **given)
