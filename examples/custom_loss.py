"""A loss and a callback of your own on a capture: penalises needle-like Gaussians, and logs their share.

python examples/custom_loss.py scan/ runs/no_needles
"""

from pathlib import Path

import typer
from torch import Tensor

import renderkit
from renderkit.train import Callback, Progress, RenderOutput, Trainer, TrainView

MAX_RATIO = 5


def axis_ratios(scene: renderkit.Scene) -> Tensor:
    """Each Gaussian's largest scale over its middle one."""
    scales = scene.get_parameter("objects.capture.scales").sort(1).values
    return scales[:, 2] / scales[:, 1]


def anisotropy(out: RenderOutput, view: TrainView) -> Tensor:
    """A `Loss`. It could also compare `out.color`, `out.alpha` or `out.depth` with the view."""
    return (axis_ratios(out.scene) - MAX_RATIO).relu().mean()


class LogNeedles(Callback):
    """Adds `needles` to the lines of log.jsonl."""

    every = 100

    def on_step(self, trainer: Trainer, progress: Progress) -> None:
        needles = (axis_ratios(trainer.scene) > 2 * MAX_RATIO).float().mean().item()
        trainer.record(needles=needles)
        print(f"step {progress.step}: {progress.count:,} Gaussians, of which {needles:.1%} are needles")


def main(capture: Path, run: Path, count: int = 10_000, steps: int = 1000) -> None:
    loss = {"l1": 0.8, "ssim": 0.2, anisotropy: 0.1}
    result = renderkit.fit(capture, run, loss=loss, callbacks=[LogNeedles()], count=count, steps=steps)
    print(f"PSNR: {result.summary['psnr']:.2f} dB")


if __name__ == "__main__":
    typer.run(main)
