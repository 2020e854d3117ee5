"""The stages of posing, as one fraction that is done."""

from collections.abc import Callable
from dataclasses import dataclass

from renderkit.reconstruct.poses.worker import Progress

# What the user reads, and about where each begins and ends.
_STAGES = {
    "keyframes": ("choosing frames", 0.0, 0.1),
    "features": ("finding features", 0.1, 0.45),
    "neighbors": ("matching neighbours", 0.45, 0.6),
    "draft": ("mapping a draft", 0.6, 0.65),
    "loops": ("matching similar views", 0.65, 0.8),
    "global": ("global mapping", 0.8, 0.9),
    "incremental": ("incremental mapping", 0.9, 0.95),
    "intrinsics": ("refining the lens", 0.95, 1.0),
}


@dataclass(frozen=True)
class Stages:
    report: Progress

    def begin(self, stage: str) -> None:
        """Reports the start of a stage that cannot tell how far it is."""
        self.progress(stage)(0)

    def progress(self, stage: str, start: float = 0, stop: float = 1) -> Callable[[float], None]:
        """A function that takes the fraction done of this part of a stage."""
        label, begin, end = _STAGES[stage]

        def report(done: float) -> None:
            self.report(begin + (end - begin) * (start + (stop - start) * done), label)

        return report
