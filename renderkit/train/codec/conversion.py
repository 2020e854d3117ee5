"""`convert` to a .g2d file: checks it with no torch, finds a run's target, and encodes that."""

import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.errors import InputError
from renderkit.io.files import require_file
from renderkit.io.g2d import SUFFIX, is_g2d, read_g2d
from renderkit.io.writing import OutputPolicy, write_bytes
from renderkit.primitives.fields import warn_of_keyframes
from renderkit.reconstruct.options import ConvertOptions
from renderkit.scene.source import Overrides, SceneSource, expand_user, is_scene, read_source
from renderkit.train.run.folder import RENDER_FLOAT
from renderkit.train.run.stored import StoredRun

if TYPE_CHECKING:
    import torch

    from renderkit.io.images.buffer import ImageBuffer
    from renderkit.train.data import Dataset

_OWN_OPTIONS = {"label", "overwrite", "bpp", "psnr"}
# An image is a run's target if the run scores on it, to this many dB, what its summary says.
_SAME_SCORE = 0.05
# Any higher score counts as this one, as rounding decides it.
_EXACT_PSNR = 70
# A target is sought up to this many folders above the run.
_MAX_DEPTH = 3


@dataclass(frozen=True)
class ImageConversion:
    """A conversion to a .g2d file, whose input, output and options have been checked."""

    path: Path
    output: Path
    options: ConvertOptions
    policy: OutputPolicy
    source: SceneSource | None
    """None if the input is an image."""
    needs_torch = True

    @classmethod
    def check(
        cls, paths: list[Path], output: Path, options: ConvertOptions, overrides: Overrides
    ) -> "ImageConversion":
        bpp, psnr = map(options.label, ("bpp", "psnr"))
        if len(paths) != 1:
            raise InputError(f"{output}: holds one image, so it takes one input; got {len(paths)}")
        if (options.bpp is None) == (options.psnr is None):
            raise InputError(
                f"{output}: needs either {bpp}, such as 0.5, or {psnr}, such as 35, and not both"
            )
        for name in options.model_dump(exclude=_OWN_OPTIONS, exclude_defaults=True):
            raise InputError(f"{options.label(name)}: is for splats, and {output} is an image")
        (path,), hint = paths, f"give {options.label('overwrite')} to replace it"
        source = read_source(path, overrides) if is_scene(path) else None
        if source and source.spec.is_3d and not StoredRun(path).image_summary:
            raise InputError(f"{path}: is 3D, and a {SUFFIX} file holds an image; `render` makes one")
        if not source:
            require_file(path)
            for node in overrides.values():
                raise InputError(f"{node.location}: is for a scene, and {path} is an image")
        policy = OutputPolicy(overwrite=options.overwrite, inputs=() if source else (path,), hint=hint)
        policy.check(output)
        if source:
            warn_of_keyframes(source.spec.objects, f"a {SUFFIX} file")
        return cls(path, output, options, policy, source)

    def run(self, device: str, progress: Callable[[float, str], None] | None = None) -> dict[str, Any]:
        """Writes the output, and returns the summary."""
        from renderkit.ops.native import choose_device
        from renderkit.scene.module import primitive_count, render_image
        from renderkit.train.codec.encoder import encode_to_bpp, encode_to_psnr
        from renderkit.train.config import OptionError
        from renderkit.train.evaluate import image_scores

        data, reference = self._read(choose_device(device))
        target, progress = data.require_target(), progress or (lambda done, stage: None)
        try:
            if self.options.psnr:
                encoding = encode_to_psnr(data, self.options.psnr, progress)
            else:
                encoding = encode_to_bpp(data, self.options.bpp or 0, progress)
        except OptionError as error:
            raise InputError(f"{self.options.label(str(error.keys[0]))}: {error.problem}") from None
        write_bytes(self.output, encoding.data, self.policy)
        return {
            "output": str(self.output),
            "format": SUFFIX[1:],
            "size": list(target.size),
            "count": primitive_count(encoding.scene),
            "bytes": len(encoding.data),
            "bpp": 8 * len(encoding.data) / math.prod(target.size),
            **image_scores(target, render_image(encoding.scene)),
            "reference": reference and str(reference),
        }

    def describe(self, summary: dict[str, Any]) -> str:
        """The summary as a line of text."""
        sizes = "{count:,} Gaussian(s), {bytes:,} bytes, {bpp:.4f} bpp".format_map(summary)
        quality = "identical to" if math.isinf(psnr := summary["fit_psnr"]) else f"{psnr:.2f} dB against"
        reference = summary["reference"] or f"the render of {self.path}"
        weighted = " (fit_psnr: under any mask, and premultiplied)" * (psnr != summary["psnr"])
        return f"{self.output}: {sizes}, {quality} {reference}{weighted}"

    def _read(self, device: "torch.device") -> "tuple[Dataset, Path | None]":
        """What to encode, and its file. That is a run's own target if it can be found, and else a render."""
        from renderkit.scene.build import build_scene
        from renderkit.scene.module import render_image
        from renderkit.train.data import Dataset
        from renderkit.train.target_image import MaskedImage

        if not self.source:
            return Dataset.from_image(self.path, device=device), self.path
        rendered = render_image(build_scene(self.source, device))
        run = StoredRun(self.path)
        if summary := run.image_summary:
            if found := _find_target(run.path, summary, rendered, device):
                return found
            warnings.warn(
                f"{self.path}: its target is gone, or the one or the other has changed; so the model's own "
                "render is encoded, and the PSNR is against that",
                stacklevel=4,
            )
        if summary and not (run.path / RENDER_FLOAT).exists():
            rendered = rendered.clip()  # as its target was within 0 to 1
        elif is_g2d(self.path):
            rendered = _without_overshoot(rendered, read_g2d(self.path).header.peak)
        return Dataset.from_target(MaskedImage(rendered), device), None


def _without_overshoot(rendered: "ImageBuffer", peak: float) -> "ImageBuffer":
    """Caps a render at its original's peak, or at 1. What is over that would raise the peak of its PSNR."""
    capped = rendered.from_premultiplied(rendered.premultiply().clip(max=max(peak, 1)), is_float=True)
    return replace(capped, profile=rendered.profile, emissive=rendered.emissive)


def _find_target(
    run: Path, summary: dict[str, Any], rendered: "ImageBuffer", device: "torch.device"
) -> "tuple[Dataset, Path] | None":
    """The run's target with its mask, if the run still scores on it what its summary says.

    A run stores paths as they were typed, in a working folder that is probably this one or one above the run.
    """
    from renderkit.train.data import Dataset
    from renderkit.train.evaluate import image_fit_psnr

    typed = [summary["settings"][key] for key in ("target", "mask")]
    for folder in (Path(), *(run.joinpath(*[os.pardir] * levels) for levels in range(_MAX_DEPTH + 1))):
        with suppress(InputError, OSError, TypeError, ValueError):
            image, mask = (path and folder / expand_user(path) for path in typed)
            if not (image and image.is_file()):
                continue
            target = (data := Dataset.from_image(image, mask=mask, device=device)).require_target()
            stated = min(summary.get("fit_psnr") or math.inf, _EXACT_PSNR)
            is_same = target.size == rendered.size
            if is_same and abs(min(image_fit_psnr(target, rendered), _EXACT_PSNR) - stated) < _SAME_SCORE:
                return data, image
    return None
