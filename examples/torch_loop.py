"""An op in a plain torch loop: fits 2D Gaussians to an image with `torch.optim.Adam`.

python examples/torch_loop.py photo.png
"""

from pathlib import Path

import imageio.v3 as iio
import torch
import typer

from renderkit import ops


def main(image: Path, count: int = 2000, steps: int = 500) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = torch.tensor(iio.imread(image, plugin="pillow", mode="RGB"), device=device) / 255
    height, width = target.shape[:2]
    spacing = (width * height / count) ** 0.5

    torch.manual_seed(0)
    means = torch.rand(count, 2, device=device) * torch.tensor([width, height], device=device)
    cholesky = torch.tensor([0.7 * spacing, 0, 0.7 * spacing], device=device).repeat(count, 1)
    colors = torch.zeros(count, 3, device=device)
    optimizer = torch.optim.Adam(
        [
            {"params": [means.requires_grad_(), cholesky.requires_grad_()], "lr": 0.03 * spacing},
            {"params": [colors.requires_grad_()], "lr": 0.02},
        ]
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for _ in range(steps):
        loss = (ops.gaussians2d(means, cholesky, colors, width, height) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"PSNR: {-10 * loss.log10():.2f} dB")


if __name__ == "__main__":
    typer.run(main)
