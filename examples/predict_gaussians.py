"""A network that predicts a 2D Gaussian for each pixel of a small image, to render it at twice the size.

python examples/predict_gaussians.py photo.png
"""

from pathlib import Path

import imageio.v3 as iio
import torch
import typer
from torch import Tensor, nn

from renderkit import ops

CROP, BATCH = 32, 8


class GaussianDecoder(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        layers = nn.Conv2d(3, width, 5, padding=2, padding_mode="replicate"), nn.ReLU()
        self.net = nn.Sequential(*layers, nn.Conv2d(width, width, 1), nn.ReLU(), nn.Conv2d(width, 8, 1))

    def forward(self, images: Tensor, scale: int) -> Tensor:
        """From `(B, 3, H, W)` to `(B, scale * H, scale * W, 3)`."""
        height, width = images.shape[2:]
        offsets, shapes, residuals = (0.1 * self.net(4 * images - 2)).flatten(2).mT.split([2, 3, 3], 2)
        centers = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).to(images) + 0.5
        cholesky = shapes + images.new_tensor([0.5, 0, 0.5])
        colors = (images.flatten(2).mT + residuals) / (2 * torch.pi * 0.5**2)
        means = centers + offsets
        return ops.gaussians2d(scale * means, scale * cholesky, colors, scale * width, scale * height)


def main(image: Path, steps: int = 2000) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photo = torch.tensor(iio.imread(image, plugin="pillow", mode="RGB"), device=device) / 255
    crops = photo.unfold(0, CROP, 1).unfold(1, CROP, 1)  # (rows, columns, 3, CROP, CROP)

    torch.manual_seed(0)
    decoder = GaussianDecoder().to(device)
    optimizer = torch.optim.Adam(decoder.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        targets = crops[torch.randint(crops.shape[0], (BATCH,)), torch.randint(crops.shape[1], (BATCH,))]
        error = decoder(nn.functional.avg_pool2d(targets, 2), 2) - targets.movedim(1, 3)
        optimizer.zero_grad()
        error[:, 4:-4, 4:-4].abs().mean().backward()  # a border pixel lacks its neighbours' Gaussians
        optimizer.step()
        scheduler.step()
        if step in (1, steps):
            enlarged = decoder(nn.functional.avg_pool2d(photo.movedim(2, 0), 2)[None], 2)[0]
            error = (enlarged - photo[: enlarged.shape[0], : enlarged.shape[1]])[4:-4, 4:-4]
            print(f"step {step}, PSNR: {-10 * error.square().mean().log10():.2f} dB")


if __name__ == "__main__":
    typer.run(main)
