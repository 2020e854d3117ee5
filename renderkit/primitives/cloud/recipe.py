"""What the picture fits of spheres and points share."""

from torch import Tensor

from renderkit.primitives.base import Tensors
from renderkit.primitives.blobs import BlobRecipe


class CloudRecipe(BlobRecipe):
    OWN_KEYS = (*BlobRecipe.OWN_KEYS, "origin", "radius", "radius_units", "max_count", "shading", "light")
    SIZES = "radii"
    # Under one pixel, a sphere is a dot and a point is enlarged: neither radius would get a gradient.
    LEAST_SIZE = 1.05

    def shapes(self, places: Tensor, sizes: Tensor) -> Tensors:
        return {"positions": places * self.pixel, "radii": sizes * self.pixel}
