"""A backdrop of one flat colour, such as a studio's or a blown-out sky.

No photo tells its depth, so a fit may paint it on Gaussians anywhere, which are no surface of the subject.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from renderkit.extras import import_optional

# A backdrop has this fraction of the pixels on the images' borders, to within an 8-bit level. A plain wall
# does not.
_MIN_FRACTION = 0.2
# The levels within which a pixel then counts as part of it.
_TOLERANCE = 4


def find_backdrop(images: Sequence[Tensor]) -> Tensor | None:
    """The colour `(3,)` of the backdrop of some uint8 images, if they have one."""
    border = torch.cat([_border(image) for image in images])
    colors, counts = border.unique(dim=0, return_counts=True)
    color: Tensor = colors[counts.argmax()]
    return color if (_distances(border, color) <= 1).float().mean() >= _MIN_FRACTION else None


def backdrop_mask(image: Tensor, color: Tensor) -> Tensor:
    """`(H, W)`: the regions of that colour that reach the image's border. Others are the subject's."""
    labels, count = import_optional("scipy.ndimage", "a mesh").label(
        (_distances(image, color) <= _TOLERANCE).cpu().numpy()
    )
    labels, is_backdrop = torch.from_numpy(labels), torch.zeros(count + 1, dtype=torch.bool)
    is_backdrop[_border(labels)] = True
    is_backdrop[0] = False
    return is_backdrop.to(image.device)[labels.to(image.device)]


def _border(image: Tensor) -> Tensor:
    return torch.cat([image[0], image[-1], image[:, 0], image[:, -1]])


def _distances(pixels: Tensor, color: Tensor) -> Tensor:
    return (pixels.short() - color).abs().amax(-1)
