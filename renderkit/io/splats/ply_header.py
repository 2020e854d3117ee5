"""The render settings in a splat PLY's header comments, and the warning about unread properties."""

import math
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from renderkit.errors import join_truncated, quote_excerpt
from renderkit.io import DEFAULT_BLUR
from renderkit.io.ply import Ply, describe_ignored
from renderkit.io.splats.data import DEFAULT_UP, Splats, Vector

_BRUSH_BLUR = 0.1
_UP_LETTERS: dict[str, Vector] = {"x": (1.0, 0.0, 0.0), "y": DEFAULT_UP, "z": (0.0, 0.0, 1.0)}

# Matches the key of a comment that may affect the image. Most comments only name the program that wrote the
# file.
_RENDERING_KEY = re.compile(
    r"^(postshot|renderkit)\.|anti.?alias|render.?mode|rasteri[sz]|colou?r.?space|gamma|\bmip\b|kernel|"
    r"ax[ie]s\b|coordinate|transform\b|offset|\b(2dgs|3dgut)\b"
)
_AUTHOR_KEY = re.compile(r"(generated|exported|created|written) ")


@dataclass(frozen=True)
class PlySettings:
    """The render settings that a PLY's comments declare."""

    antialiased: bool = False
    blur: float = DEFAULT_BLUR
    up: Vector = DEFAULT_UP
    flat: bool = False
    """Whether they are 2D Gaussians, whose third scale means nothing."""

    def apply(self, splats: Splats) -> Splats:
        """The splats with these settings. 2D Gaussians are flattened in place."""
        if self.flat:
            splats.flatten_to_discs()
        return replace(splats, antialiased=self.antialiased, blur=self.blur, up=self.up)


def parse_comments(ply: Ply) -> PlySettings:
    """Parses the comments, and warns about those that may affect the image and are not understood."""
    settings, blur, ignored = PlySettings(), None, []
    for comment in ply.comments:
        key, _, value = re.sub(r"\s*[:=]\s*", "=", " ".join(comment.lower().split()), count=1).partition("=")
        match key, value:
            case "splatrendermode", "mip":
                settings = replace(settings, antialiased=True, blur=_BRUSH_BLUR)
            case "splatrendermode", "2dgs":
                settings = replace(settings, flat=True)
            case "postshot.anti_aliasing", "1":
                settings = replace(settings, antialiased=True)
            case "vertical axis", _ if up := _parse_up(value):
                settings = replace(settings, up=up)
            case "renderkit.blur", _ if len(numbers := _parse_floats(value)) == 1 and numbers[0] >= 0:
                blur = numbers[0]
            case (
                ("splatrendermode", "default")
                | ("postshot.anti_aliasing", "0")
                | ("postshot.color.eotf", "srgb")
                | ("postshot.color.primaries", "srgb" | "rec709" | "rec.709")
            ):
                pass
            case _ if _RENDERING_KEY.search(key) and not _AUTHOR_KEY.match(key):
                ignored.append(comment)
    if ignored:
        listed = join_truncated(map(quote_excerpt, ignored))
        warnings.warn(
            f"{ply.path}: ignored {len(ignored):,} comment(s) that may change the image: {listed}",
            stacklevel=2,
        )
    return settings if blur is None else replace(settings, blur=blur)


def format_comments(splats: Splats) -> list[str]:
    """The header comments from which `parse_comments` recovers these splats' settings."""
    comments = ["SplatRenderMode: mip"] * splats.antialiased
    if splats.antialiased or splats.blur != DEFAULT_BLUR:
        comments.append(f"renderkit.blur={splats.blur!r}")
    if splats.up != DEFAULT_UP:
        x, y, z = splats.up
        letter = next((letter for letter, up in _UP_LETTERS.items() if up == splats.up), None)
        comments.append(f"Vertical Axis: {letter or f'{x!r} {y!r} {0.0 - z!r}'}")
    return comments


def warn_unread_properties(ply: Ply, read: Mapping[str, Collection[str]]) -> None:
    """Warns about the columns and elements that are not in `read`, which lists columns by element."""
    columns = [name for key, names in read.items() for name in ply.elements[key].properties.keys() - names]
    others = {
        name: element.count
        for name, element in ply.elements.items()
        if name not in read and element.count and element.properties
    }
    if parts := describe_ignored(sorted(columns), others):
        warnings.warn(f"{ply.path}: ignored {'; '.join(parts)}", stacklevel=2)


def _parse_floats(text: str) -> list[float]:
    """The numbers in a text; empty unless every word is a finite number."""
    try:
        numbers = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _parse_up(text: str) -> Vector | None:
    """The up direction from an axis letter, or from Brush's three numbers, which have z negated."""
    match _parse_floats(text):
        case [x, y, z] if 0 < (length := math.hypot(x, y, z)) < math.inf:
            return x / length, y / length, 0.0 - z / length
    return _UP_LETTERS.get(text)
