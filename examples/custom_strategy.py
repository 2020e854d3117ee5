"""A strategy of your own: prunes faint Gaussians, and splits those with the largest position gradients.

python examples/custom_strategy.py scan/ split.ply
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import typer

from renderkit.train import Dataset, DensifyResult, Primitive, Strategy, Trainer, TrainState, initialize


@dataclass(kw_only=True)
class SplitStrategy(Strategy):
    """Its fields are hyperparameters, beside those of the schedule that it inherits."""

    min_opacity: float = 0.02
    shrink: float = 1.6

    def densify(self, model: Primitive, state: TrainState, count: int) -> DensifyResult:
        arrays = model.arrays()
        kept = arrays["opacities"] > self.min_opacity
        alive = int(kept.sum())
        parents = (state.grad_norms("means") * kept).topk(min(count - alive, alive)).indices
        kept[parents] = False

        children = {key: array[parents.repeat(2)] for key, array in arrays.items()}
        noise = torch.empty_like(children["means"]).normal_(generator=state.generator)
        children["means"] += noise * children["scales"].mean(1, keepdim=True)
        children["scales"] /= self.shrink
        return DensifyResult(kept, children)


def main(capture: Path, output: Path, count: int = 10_000, steps: int = 1000) -> None:
    data = Dataset.from_capture(capture)
    scene = initialize(data, "gaussians3d", count=count, steps=steps)
    trainer = Trainer(scene, data, strategy=SplitStrategy(densifications=20), count=count, steps=steps)
    trainer.run()
    scene.save(output, frame="capture")
    print(f"PSNR: {trainer.evaluate()['psnr']:.2f} dB")


if __name__ == "__main__":
    typer.run(main)
