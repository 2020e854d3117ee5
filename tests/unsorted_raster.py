"""Seeded spheres and points, rendered by the op or by the reference."""

from dataclasses import dataclass, field

import torch

from renderkit import ops
from tests import frames
from tests.random_gaussians import random_gaussians
from tests.reference import unsorted_raster as reference

PRIMITIVE_NAMES = ("positions", "radii", "features", "opacities")
NAMES = (*PRIMITIVE_NAMES, "background", "viewmat", "K")

# The tolerances of outputs and of gradients that the specifications give for the conformance vectors.
SPHERE_TOLERANCES, POINT_TOLERANCES = (3e-4, 3e-3), (2e-4, 3e-4)


@dataclass(frozen=True)
class PrimitiveType:
    """Spheres or points: the op's name, its tolerances and its default options."""

    name: str
    tolerances: tuple[float, float]
    options: dict = field(default_factory=dict)

    def random_scene(self, count, width, height, *, channels=3, pixels=(0.3, 8.0), **options):
        """The op's tensors by name. `pixels` is the range of the radii."""
        gaussians = random_gaussians(count, width, height, row=(channels,), sigmas=pixels, **options)
        radii = gaussians["scales"][:, 0]
        if self.name == "points":
            fractions = torch.rand(count, generator=torch.Generator().manual_seed(count))
            radii = pixels[0] * (pixels[1] / pixels[0]) ** fractions
        arrays = (
            gaussians["means"],
            radii,
            gaussians["colors"],
            gaussians["opacities"],
            torch.linspace(0.2, 0.9, channels),
        )
        return dict(zip(NAMES, (*arrays, gaussians["viewmat"], gaussians["K"]), strict=True))

    def render(self, tensors, width, height, model="pinhole", **options):
        arrays = {name: value for name, value in tensors.items() if name not in ("viewmat", "K")}
        camera = ops.Camera(tensors["viewmat"], tensors["K"], width, height, model)
        return getattr(ops, self.name)(**arrays, camera=camera, **self.options | options)

    def reference(self, tensors, width, height, **options):
        return getattr(reference, self.name)(**tensors, width=width, height=height, **self.options | options)

    def outputs_and_grads(self, *arguments, **options):
        return frames.outputs_and_grads(self.render, *arguments, **options)

    @property
    def wide_row_tolerances(self):
        """The tolerances with the gradient's applied to each row too, for ill-conditioned scenes."""
        return *self.tolerances, self.tolerances[1]

    def assert_agrees(self, *arguments, **options):
        return frames.assert_agrees(
            self.render, self.reference, *arguments, **{"tolerances": self.tolerances, **options}
        )


SPHERES = PrimitiveType("spheres", SPHERE_TOLERANCES, {"gamma": 0.1, "near": 0.2, "far": 7.0})
POINTS = PrimitiveType("points", POINT_TOLERANCES)
