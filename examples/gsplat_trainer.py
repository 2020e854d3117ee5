"""A trainer in the style of gsplat's own, on `renderkit.compat.gsplat`. It needs neither gsplat nor a GPU.

python examples/gsplat_trainer.py scan/ splats.ply
python examples/gsplat_trainer.py scan/ splats.ply --strategy mcmc --cap-max 100000

The constants are those of gsplat's recipe for 30,000 steps, with each interval scaled to `--steps`.
It needs SfM points. The PLY is in its training coordinates: y is up, and the subject is at the origin.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn import ParameterDict

from renderkit import ops
from renderkit.compat.gsplat import export_splats
from renderkit.compat.gsplat.optimizers import SelectiveAdam
from renderkit.compat.gsplat.rendering import rasterization
from renderkit.compat.gsplat.strategy import DefaultStrategy, MCMCStrategy
from renderkit.train import Dataset, TrainView

RECIPE_STEPS = 30_000
MIN_INTERVAL = 20  # a short run that refined more often would grow on the noise of a few views
SCENE_SCALE = 2.45  # the world is scaled to this extent, as MCMC's noise and penalty depend on its unit
SH_DEGREE, SH_C0 = 3, 0.28209479177387814
LEARNING_RATES = {
    "means": 1.6e-4 * SCENE_SCALE,
    "scales": 5e-3,
    "quats": 1e-3,
    "opacities": 5e-2,
    "sh0": 2.5e-3,
    "shN": 2.5e-3 / 20,
}
SSIM_WEIGHT, OPACITY_REG, SCALE_REG = 0.2, 0.01, 0.01


class View(NamedTuple):
    """A photo over black and its camera, each as a batch of one."""

    pixels: Tensor
    mask: Tensor | None
    viewmats: Tensor
    Ks: Tensor
    camera_model: str


def world_scale(views: Sequence[TrainView]) -> float:
    """The factor that makes `SCENE_SCALE` 1.1 times the greatest distance of a camera from their mean."""
    centers = torch.stack([view.camera.viewmat for view in views if view.camera]).inverse()[:, :3, 3]
    return SCENE_SCALE / (1.1 * float((centers - centers.mean(0)).norm(dim=1).max()))


def to_view(view: TrainView, scale: float) -> View:
    assert view.camera
    viewmats = view.camera.viewmat[None].clone()
    viewmats[:, :3, 3] *= scale
    mask = None if view.mask is None else view.mask[None, ..., None]
    return View(view.image[None, ..., :3], mask, viewmats, view.camera.K[None], view.camera.model)


def create_splats(points: Tensor, colors: Tensor, opacity: float, scale: float) -> ParameterDict:
    """A round Gaussian on each point, sized by the distance to its three nearest neighbours."""
    distances = ops.knn(points, None, 4)[1][:, 1:].square().mean(1, keepdim=True).sqrt()
    return ParameterDict(
        {
            "means": points,
            "scales": (scale * distances).clamp(min=1e-7).log().repeat(1, 3),
            "quats": torch.rand(len(points), 4, device=points.device),
            "opacities": points.new_full((len(points),), opacity).logit(),
            "sh0": (colors[:, None] - 0.5) / SH_C0,
            "shN": points.new_zeros(len(points), (SH_DEGREE + 1) ** 2 - 1, 3),
        }
    )


def create_optimizers(splats: ParameterDict, visible_adam: bool) -> dict[str, torch.optim.Optimizer]:
    groups = {name: [{"params": splats[name], "lr": lr}] for name, lr in LEARNING_RATES.items()}
    if visible_adam:
        return {name: SelectiveAdam(group, eps=1e-15, betas=(0.9, 0.999)) for name, group in groups.items()}
    return {name: torch.optim.Adam(group, eps=1e-15, fused=True) for name, group in groups.items()}


def render(splats: ParameterDict, view: View, sh_degree: int) -> tuple[Tensor, dict[str, Any]]:
    colors, _, info = rasterization(
        means=splats["means"],
        quats=splats["quats"],
        scales=splats["scales"].exp(),
        opacities=splats["opacities"].sigmoid(),
        colors=torch.cat([splats["sh0"], splats["shN"]], 1),
        viewmats=view.viewmats,
        Ks=view.Ks,
        width=view.pixels.shape[2],
        height=view.pixels.shape[1],
        sh_degree=sh_degree,
        packed=False,
        camera_model=view.camera_model,
    )
    return colors if view.mask is None else view.pixels.lerp(colors, view.mask), info


def train(
    splats: ParameterDict,
    optimizers: dict[str, torch.optim.Optimizer],
    strategy: DefaultStrategy | MCMCStrategy,
    views: list[View],
    steps: int,
) -> None:
    factor = steps / RECIPE_STEPS
    for name in ("refine_start_iter", "refine_stop_iter", "refine_every", "reset_every"):
        if hasattr(strategy, name):
            setattr(strategy, name, max(int(getattr(strategy, name) * factor), MIN_INTERVAL))
    sh_degree_interval = max(int(1000 * factor), 1)
    strategy.check_sanity(splats, optimizers)
    if isinstance(strategy, DefaultStrategy):
        state = strategy.initialize_state(scene_scale=SCENE_SCALE)
    else:
        state = strategy.initialize_state()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers["means"], gamma=0.01 ** (1 / steps))

    order: list[int] = []
    for step in range(steps):
        order = order or torch.randperm(len(views)).tolist()
        view = views[order.pop()]
        colors, info = render(splats, view, min(step // sh_degree_interval, SH_DEGREE))
        strategy.step_pre_backward(splats, optimizers, state, step, info)
        l1 = torch.nn.functional.l1_loss(colors, view.pixels)
        loss = l1.lerp(1 - ops.ssim(colors, view.pixels).mean(), SSIM_WEIGHT)
        if isinstance(strategy, MCMCStrategy):
            loss = loss + OPACITY_REG * splats["opacities"].sigmoid().mean()
            loss = loss + SCALE_REG * splats["scales"].exp().mean()
        loss.backward()

        for optimizer in optimizers.values():
            if isinstance(optimizer, SelectiveAdam):
                optimizer.step((info["radii"] > 0).all(-1).any(0))
            else:
                optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        scheduler.step()
        if isinstance(strategy, DefaultStrategy):
            strategy.step_post_backward(splats, optimizers, state, step, info, packed=False)
        else:
            strategy.step_post_backward(
                splats, optimizers, state, step, info, lr=float(scheduler.get_last_lr()[0])
            )


@torch.no_grad()
def evaluate(splats: ParameterDict, views: list[View]) -> dict[str, float]:
    """The means of the views' PSNRs and SSIMs."""
    pairs = [(render(splats, view, SH_DEGREE)[0].clamp(0, 1), view.pixels) for view in views]
    return {
        "psnr": fmean(float(-10 * (colors - pixels).square().mean().log10()) for colors, pixels in pairs),
        "ssim": fmean(float(ops.ssim(colors, pixels)) for colors, pixels in pairs),
    }


def main(
    capture: Path,
    output: Path,
    strategy: Literal["default", "mcmc"] = "default",
    steps: int = 7000,
    cap_max: int = 1_000_000,
    visible_adam: bool = False,
    seed: int = 42,
    device: str = "auto",
) -> dict[str, float]:
    if steps < 1 or output.suffix.lower() != ".ply":
        raise ValueError("expected at least one step, and a .ply file to write")
    torch.manual_seed(seed)
    data = Dataset.from_capture(capture, priors=False, device=device)
    points, colors = data.sfm_points()
    scale = world_scale([*data.train, *data.test])
    is_mcmc = strategy == "mcmc"
    splats = create_splats(scale * points, colors, *((0.5, 0.1) if is_mcmc else (0.1, 1.0)))
    optimizers = create_optimizers(splats, visible_adam)
    views = [to_view(view, scale) for view in data.train]

    start = time.perf_counter()
    train(splats, optimizers, MCMCStrategy(cap_max=cap_max) if is_mcmc else DefaultStrategy(), views, steps)
    scores = evaluate(splats, [to_view(view, scale) for view in data.test] or views)
    scores |= {"count": len(splats["means"]), "seconds": time.perf_counter() - start}
    export_splats(**splats, format="ply", save_to=output)
    print("PSNR: {psnr:.2f} dB, SSIM: {ssim:.4f}, {count:,} Gaussians, {seconds:.1f} s".format(**scores))
    return scores


if __name__ == "__main__":
    try:
        typer.run(main)
    except ValueError as error:  # how renderkit reports a wrong file
        sys.exit(f"error: {error}")
