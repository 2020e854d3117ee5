"""3D Gaussians in plain float64 torch: every Gaussian at every pixel, with gradients by autograd."""

import math

import torch


def quat_to_rotmat(quats):
    w, x, y, z = (quats / quats.norm(dim=1, keepdim=True)).unbind(1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def covariances(quats, scales):
    axes = quat_to_rotmat(quats) * scales[:, None]
    return axes @ axes.mT


def sh_basis(directions, degree):
    """Real spherical harmonics with the Condon-Shortley phase, by the recurrence of Legendre's functions."""
    x, y, z = (directions / directions.norm(dim=1, keepdim=True)).unbind(1)
    azimuthal = [torch.complex(torch.ones_like(x), torch.zeros_like(x))]
    for _ in range(degree):
        azimuthal.append(azimuthal[-1] * torch.complex(x, y))

    def legendre(band, m):  # without the factor sin^m, which `azimuthal` holds
        if band <= m:
            return torch.full_like(z, (band == m) * (-1) ** m * math.prod(range(1, 2 * m, 2)))
        return ((2 * band - 1) * z * legendre(band - 1, m) - (band + m - 1) * legendre(band - 2, m)) / (
            band - m
        )

    columns = []
    for band in range(degree + 1):
        for order in range(-band, band + 1):
            m = abs(order)
            square = (2 * band + 1) / (4 * math.pi) * math.factorial(band - m) / math.factorial(band + m)
            wave = azimuthal[m].imag if order < 0 else azimuthal[m].real
            columns.append(math.sqrt(square * (2 if m else 1)) * legendre(band, m) * wave)
    return torch.stack(columns, 1)


def _project(points, K, width, height, model):
    """The 2D means, and the projection's Jacobian, which shapes the 2D covariances."""
    focal, principal = K.diagonal()[:2], K[:2, 2]

    def pixels(p):
        if model == "fisheye":
            radius = (p[:, :2].square().sum(1, keepdim=True) + 1e-16).sqrt()
            return focal * p[:, :2] * torch.atan2(radius, p[:, 2:]) / radius + principal
        return focal * (p[:, :2] if model == "ortho" else p[:, :2] / p[:, 2:]) + principal

    clamped = points
    if model == "pinhole":
        size = K.new_tensor([width, height])
        tangents = (points[:, :2] / points[:, 2:]).clamp(
            (-0.15 * size - principal) / focal, (1.15 * size - principal) / focal
        )
        clamped = torch.cat([tangents * points[:, 2:], points[:, 2:]], 1)
    return pixels(points), torch.func.jacrev(lambda p: pixels(p).sum(0))(clamped).transpose(0, 1)


def project(means, covars, viewmat, K, width, height, model="pinhole", blur=0.3):
    """The 2D means, depths, blurred 2D covariances, and antialiasing's factors on the opacity."""
    rotation = viewmat[:3, :3]
    points = means @ rotation.T + viewmat[:3, 3]
    means2d, jacobians = _project(points, K, width, height, model)
    cov2d = jacobians @ rotation @ covars @ (jacobians @ rotation).mT
    blurred = cov2d + blur * torch.eye(2)
    compensations = (_determinants(cov2d) / _determinants(blurred)).clamp(min=0.005**2).sqrt()
    return means2d, points[:, 2], blurred, compensations


def composite_weights(
    means, covars, opacities, colors, viewmat, K, width, height, *,
    model="pinhole", sh_degree=None, antialiased=False, near=0.01, far=1e10, blur=0.3,
):  # fmt: skip
    """Compositing weights `(H, W, N)`, colours, depths, and the pixels that are near no threshold."""
    rotation, translation = viewmat[:3, :3], viewmat[:3, 3]
    points = means @ rotation.T + translation
    depths = points[:, 2].detach()
    order = depths.float().argsort(stable=True)
    order = order[(depths[order] >= near) & (depths[order] <= far)]
    means, covars, opacities, colors, points = (a[order] for a in (means, covars, opacities, colors, points))
    means2d, _, blurred, compensations = project(means, covars, viewmat, K, width, height, model, blur)
    if antialiased:
        opacities = opacities * compensations
    if sh_degree is not None:
        basis = sh_basis(means + torch.linalg.solve(rotation, translation), sh_degree)
        colors = (0.5 + (basis[..., None] * colors[:, : basis.shape[1]]).sum(1)).clamp(min=0)

    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    offsets = torch.stack([x, y], 2)[:, :, None] - means2d
    raw = opacities * torch.exp(
        -0.5 * torch.einsum("hwni,nij,hwnj->hwn", offsets, blurred.inverse(), offsets)
    )
    alphas = torch.where(raw >= 1 / 255, raw.clamp(max=0.99), 0)
    transmittance = (1 - alphas).cumprod(2)
    weights = torch.where(transmittance > 1e-4, alphas * transmittance / (1 - alphas), 0)

    reached = transmittance / (1 - alphas) > 1e-4
    close = (
        ((raw * 255 - 1).abs() < 2e-4)
        | ((raw / 0.99 - 1).abs() < 2e-6)
        | ((transmittance * 1e4 - 1).abs() < 2e-4)
    )
    return weights, colors, points[:, 2], ~(close & reached).any(2)


def render(*arguments, background=None, **options):
    """Colour, alpha, expected depth, and the pixels that are stable."""
    weights, colors, depths, stable = composite_weights(*arguments, **options)
    alpha = weights.sum(2)
    color = weights @ colors if background is None else weights @ colors + (1 - alpha[..., None]) * background
    return color, alpha, weights @ depths / alpha.clamp(min=1e-10), stable


def _determinants(matrices):
    return matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] * matrices[:, 1, 0]
