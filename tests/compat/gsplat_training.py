"""Parameters and optimisers as a gsplat trainer holds them."""

import torch

SHAPES = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": (), "sh0": (1, 3), "shN": (3, 3)}


def make_params(count, device="cpu", seed=0, **shapes):
    generator = torch.Generator().manual_seed(seed)
    arrays = {key: torch.randn(count, *row, generator=generator) for key, row in (SHAPES | shapes).items()}
    arrays["scales"] -= 4
    arrays["opacities"] *= 3
    return torch.nn.ParameterDict(arrays).to(device)


def make_optimizers(params):
    """An Adam for each parameter, whose moments differ from row to row and are nowhere zero."""
    optimizers = {key: torch.optim.Adam([param], lr=0.0) for key, param in params.items()}
    for key, param in params.items():
        param.grad = 1 + param.detach().abs()
        optimizers[key].step()
    return optimizers


def snapshot(params, optimizers):
    """Each parameter and its two moments, as one float64 array `(N, 3, ...)` on the CPU."""
    arrays = {}
    for key, param in params.items():
        optimizer = optimizers[key]
        assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, optimizer.state)] == [id(param)]
        assert param.is_leaf and param.requires_grad
        state = optimizer.state[param]
        arrays[key] = torch.stack([param.detach(), state["exp_avg"], state["exp_avg_sq"]], 1).cpu().double()
    return arrays


def make_info(count, seed, device="cpu", *, cameras=2, packed=False, one_radius=False):
    """What `rasterization` and a backward pass leave, with random gradients and a third of the radii zero."""
    generator = torch.Generator().manual_seed(seed)
    visible = torch.rand(cameras, count, generator=generator) > 0.3
    radii = (
        torch.randint(1, 9, (cameras, count, 2), generator=generator, dtype=torch.int32) * visible[..., None]
    )
    grads = 1e-6 * torch.randn(cameras, count, 2, generator=generator) * visible[..., None]
    ids = visible.nonzero()[:, 1].to(device) if packed else None
    radii, grads = ((array[visible] if packed else array).to(device) for array in (radii, grads))
    means2d = torch.zeros_like(grads, requires_grad=True)
    means2d.grad, means2d.absgrad = grads, 2 * grads.abs()
    radii = radii.amax(-1) if one_radius else radii
    return {
        "means2d": means2d,
        "radii": radii,
        "gaussian_ids": ids,
        "width": 150,
        "height": 100,
        "n_cameras": cameras,
    }
