"""A scene as a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from renderkit.errors import InputError
from renderkit.io.picture import Picture
from renderkit.limits import check_size
from renderkit.ops import Frame
from renderkit.ops.checks import side
from renderkit.primitives.base import Primitive, View


class Objects(nn.Module):
    """The scene's objects by name. Unlike `nn.ModuleDict`, it takes names such as `train` and `type`."""

    def __init__(self, objects: Mapping[str, Primitive]) -> None:
        super().__init__()
        self._modules.update(objects)

    def __getitem__(self, name: str) -> Primitive:
        found = self._modules[name]
        assert isinstance(found, Primitive)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def items(self) -> list[tuple[str, Primitive]]:
        return [(name, self[name]) for name in self]


class Scene(nn.Module):
    """Objects and a background. Parameters are named by their YAML paths, such as `objects.dots.means`."""

    _background: Tensor | None

    def __init__(
        self, objects: Mapping[str, Primitive], size: tuple[int, int], background: list[float] | None
    ) -> None:
        super().__init__()
        self.objects = Objects(objects)
        self.size = size
        """(width, height) in pixels."""
        self._background_channels = background
        color = None if background is None else torch.tensor(background, dtype=torch.float32)
        self.register_buffer("_background", color, persistent=False)
        self.register_buffer("_nothing", torch.zeros(()), persistent=False)

    def render(self, *, size: tuple[int, int] | None = None, scale: float | None = None) -> Frame:
        """Draws the scene at its own size, at `size` as (width, height), or at `scale` times its size."""
        view = View(*picture_size(self.size, size, scale))
        frame: Frame | None = None
        for name in self.objects:
            layer = self.objects[name].render(view)
            frame = layer if frame is None else _over(layer, frame)
        if frame is None:
            empty = self.get_buffer("_nothing").new_zeros(view.height, view.width)
            frame = Frame(empty[..., None], empty, empty)
        if self._background is None or self._background_channels == [0]:
            return frame
        return frame._replace(color=frame.color + (1 - frame.alpha)[..., None] * self._background)

    def forward(self, **options: Any) -> Frame:
        return self.render(**options)

    def get_submodule(self, target: str) -> nn.Module:
        # nn.Module looks by attribute, and would find a method for an object named `train`.
        return dict(self.named_modules()).get(target) or super().get_submodule(target)


def picture_size(own: tuple[int, int], size: tuple[int, int] | None, scale: float | None) -> tuple[int, int]:
    if size is not None and (not isinstance(size, Sequence) or len(size) != 2):
        raise InputError(f"size: expected (width, height), got {size!r}")
    if scale is None:
        width, height = own if size is None else (side("width", size[0]), side("height", size[1]))
    elif size is not None:
        raise InputError("give a size or a scale, not both")
    elif not 0 < scale < 1e9:
        raise InputError(f"scale: expected a positive number, got {scale}")
    else:
        width, height = (max(round(pixels * scale), 1) for pixels in own)
    check_size(width, height, "the size")
    return width, height


def _over(top: Frame, bottom: Frame) -> Frame:
    through = 1 - top.alpha
    return Frame(top.color + through[..., None] * bottom.color, top.alpha + through * bottom.alpha, top.depth)


def background_of(scene: Scene) -> list[float] | None:
    return scene._background_channels


def settings_of(scene: Scene) -> dict[str, dict[str, Any]]:
    return {name: model.spec.settings() for name, model in scene.objects.items()}


def count_of(scene: Scene) -> int:
    return sum(model.count for _, model in scene.objects.items())


def channels_of(scene: Scene, frame: Frame) -> Tensor:
    """`(H, W, C)`, premultiplied, with alpha last if the background is transparent."""
    if background_of(scene) is not None:
        return frame.color
    return torch.cat([frame.color, frame.alpha[..., None]], 2)


def draw_picture(scene: Scene, **options: Any) -> Picture:
    """The picture that a file gets. `options` are those of `Scene.render`."""
    with torch.no_grad():
        pixels = channels_of(scene, scene.render(**options)).contiguous()
    return Picture.from_premultiplied(pixels.cpu().numpy(), floating=True)
