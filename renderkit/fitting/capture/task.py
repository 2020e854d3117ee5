"""Fitting a capture: which photos train and which score, the start, and what the run's folder gets."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from renderkit.fitting import run_folder
from renderkit.fitting.capture import defaults, results, views
from renderkit.fitting.capture.album import Album, Page
from renderkit.fitting.capture.fingerprint import capture_fingerprint
from renderkit.fitting.capture.lesson import Lesson
from renderkit.fitting.capture.plates import Plate
from renderkit.fitting.capture.refinement import Correction
from renderkit.fitting.capture.rounds import Rounds
from renderkit.fitting.capture.scoring import Comparison, aligned
from renderkit.fitting.capture.site import Site, centres_and_forwards
from renderkit.fitting.capture.stepper import CaptureStepper
from renderkit.fitting.capture.sweep import parallax_depth, sweep
from renderkit.fitting.legacy.capture import legacy_views
from renderkit.fitting.task import Task
from renderkit.io.captures import read_capture
from renderkit.io.images.writer import write_image
from renderkit.io.threads import Submit
from renderkit.io.writing import RENDER_KIND, OutputPolicy
from renderkit.primitives import training_class
from renderkit.primitives.stepper import Stepper
from renderkit.primitives.training import NEAR, Budget, Seeds
from renderkit.ranks import Ranks
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.module import Scene, render_image
from renderkit.scene.schema import LossSpec
from renderkit.scene.source import SceneSource

_HOLDOUT, _DEGREE = 8, 3
# `fit.psnr` is checked on at most this many training views, as that happens every few steps.
_PSNR_VIEWS = 16
# A point that lies further from the subject, in its distances, is a mismatch.
_FURTHEST_POINT = 1000.0
# To cover what the photos show. A small fit starts with a third of its count instead.
_ENOUGH_SEEDS = 4000


class CaptureTask(Task):
    CHOSEN = (*Task.CHOSEN, "max_side")

    def __init__(
        self, source: SceneSource, path: Path, device: torch.device, ranks: Ranks, legacy: int | None = None
    ) -> None:
        """`legacy` is the fingerprint of a fit that renderkit 0.1.0 began, if this goes on with one."""
        self.source, self.path, self.device, self.ranks = source, path, device, ranks
        ((self.name, spec),) = source.spec.objects.items()
        fit, kind = source.spec.fit, training_class(spec.type)
        if given := spec.model_fields_set & {*kind.OWN_KEYS, *spec.ARRAYS}:
            raise source.error(("objects", self.name, min(given)), "is chosen by the fit of a capture")
        if fit.sh_degree is not None and not kind.HAS_HARMONICS:
            raise source.error(
                ("fit", "sh_degree"), f"is for spherical harmonics, and the type {spec.type} has none"
            )
        capture = read_capture(path)
        self.inputs = (*capture.files, *(file for shot in capture.images for file in shot.files))
        holdout = _HOLDOUT if fit.holdout is None and not views.own_split(capture.images) else fit.holdout
        max_side = fit.max_side or defaults.max_side(device)
        loaded = views.load_views(path, capture.images, holdout, max_side, device)
        has_alpha = any(plate.levels.shape[2] == 4 for part in loaded for plate in part)
        image, usual = source.spec.image, [1.0 if has_alpha else 0.0]
        self.background = image.background if "background" in image.model_fields_set else usual
        self.points = capture.points
        (self.trained, self.held_out), self.site, self._fingerprint = self._placed(loaded, legacy)
        plates = [*self.trained, *self.held_out]
        if not fit.max_side:
            views.warn_of_shrinking(path, plates, max_side)
        self.tone_curve = next(filter(None, (plate.shot.tone_curve for plate in plates)), None)
        self.scored = self.held_out or self.trained[::_HOLDOUT]
        self.exam = self._album_of(self.scored)

        pixels = sum(plate.lens.size[0] * plate.lens.size[1] for plate in self.trained)
        steps = defaults.steps(len(self.trained), kind.STEPS_SHARE, ranks.world_size, device)
        count = fit.count or defaults.count(pixels, kind.COUNT_SHARE, device, defaults.memory_of(device))
        chosen = {
            "count": count,
            "steps": fit.steps or (None if fit.time else steps),
            "max_side": max_side,
            "holdout": holdout,
            "loss": fit.loss if "loss" in fit.model_fields_set else LossSpec(l1=0.8, ssim=0.2),
            "sh_degree": _DEGREE if fit.sh_degree is None and kind.HAS_HARMONICS else fit.sh_degree,
        }
        self.fit = fit.model_copy(update=chosen)
        pixel = 1 / median(plate.lens.fx for plate in self.trained)
        viewmats = np.stack([self.site.viewmat(plate.shot.viewmat) for plate in self.trained])
        centres, _ = centres_and_forwards(viewmats)
        cameras = torch.tensor(centres, dtype=torch.float32, device=device)
        self.training = kind(spec, Budget(count, pixel, self.fit.sh_degree or 0, cameras, has_alpha))
        self.lesson = Lesson(
            self._album_of(self.trained),
            self.fit.loss,
            self.background or [0.0],
            fit.refine or (),
            fit.seed,
            ranks,
        )

    def _placed(self, loaded: views.Views, legacy: int | None) -> tuple[views.Views, Site, int]:
        """The views to use, the coordinates to train in, and the fingerprint."""
        points = None if self.points is None else self.points.positions
        if legacy is not None and (begun := legacy_views(loaded, points, self.background, legacy)):
            return views.visible_views(self.path, begun[0]), begun[1], legacy
        used = views.visible_views(self.path, loaded)
        site = Site.of(used[0], points, parallax_depth)
        sums = [[(plate.checksums, plate.shot.crop_radius) for plate in part] for part in used]
        return used, site, capture_fingerprint(sums, points, site, self.background)

    def _album_of(self, plates: Sequence[Plate]) -> Album:
        return Album([Page.of(plate, self.site, self.device) for plate in plates], self.device)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "ranks": self.ranks.world_size}

    def fingerprint(self) -> int:
        return self._fingerprint

    def start(self) -> tuple[Scene, Stepper]:
        fit, training = self.fit, self.training
        generator = torch.Generator(self.device).manual_seed(fit.seed)
        model = training.start(self._seeds(generator), generator)
        camera, size = self.site.lookout(self.trained)
        lookout = CameraSpec(**camera, near=NEAR, far=training.FAR)
        scene = Scene({self.name: model}, size, self.background, lookout).to(self.device)
        steps = fit.steps or defaults.steps_within(fit.time or 0, self.device)
        rounds = Rounds(steps * self.ranks.world_size, grows=training.FIRST_SHARE < 1)
        self.stepper = CaptureStepper(training, model, rounds, self.lesson)
        return scene, self.stepper

    def _seeds(self, generator: torch.Generator) -> Seeds:
        """The capture's points: thinned if they pass the count, and topped up from the photos if few."""
        count, rows = self.training.budget.count, np.zeros((0, 6))
        if self.points is not None:
            with np.errstate(over="ignore", invalid="ignore"):  # a point that overflows is too far too
                positions = self.site.to_capture.inverse().apply(self.points.positions)
                is_near = np.linalg.norm(positions, axis=1) < _FURTHEST_POINT
            colors = self.points.colors
            rows = np.hstack([positions, np.full_like(positions, 0.5) if colors is None else colors])
            rows = rows[is_near]
            self._warn_of_unused_points(len(positions), len(rows))
            rows = rows[np.sort(np.random.RandomState(self.fit.seed).permutation(len(rows))[:count])]
        seeds = torch.tensor(rows, dtype=torch.float32, device=self.device)
        least = max(round(count * self.training.FIRST_SHARE), min(-(-count // 3), _ENOUGH_SEEDS))
        if (lacking := least - len(seeds)) > 0:
            found = sweep(self.lesson.album, lacking, generator)
            seeds = torch.cat([seeds, torch.cat([found.positions, found.colors], 1)])
        return Seeds(seeds[:, :3].contiguous(), seeds[:, 3:].contiguous())

    def _warn_of_unused_points(self, total: int, near: int) -> None:
        count = self.training.budget.count
        reasons = {
            f"lie over {_FURTHEST_POINT:,.0f} times as far away as the subject": total - near,
            f"are more than --count {count} allows": near - count,
        }
        for reason, unused in reasons.items():
            if unused > 0:
                problem = (
                    f"{unused:,} of its {total:,} points {reason}, and are left out of the initialisation"
                )
                warnings.warn(f"{self.path}: {problem}", stacklevel=2)

    def fit_psnr(self, scene: Scene) -> float:
        """On training views, so that the held-out ones have no say in when the fit stops."""
        return self._training_psnr(partial(Correction.among, self.stepper.corrections))

    @torch.no_grad()
    def _training_psnr(self, correction_of: Callable[[int], Correction]) -> float:
        album = self.lesson.album
        chosen = np.linspace(0, len(album), min(len(album), _PSNR_VIEWS), endpoint=False).astype(int).tolist()
        return fmean(
            Comparison.of(self.training, self.lesson, album.fetch(index), correction_of(index)).psnr()
            for index in chosen
        )

    @torch.no_grad()
    def _end_training(self) -> list[Correction]:
        """Frees the steps' memory before scoring takes its own. Returns the photos' corrections."""
        rows = self.stepper.corrections
        del self.stepper
        self.training.detach()
        return [Correction.among(rows, index) for index in range(len(self.trained))]

    def conclude(self, scene: Scene, folder: Path | None, later: Submit, *, finished: bool) -> dict[str, Any]:
        training, lesson, site = self.training, self.lesson, self.site
        corrections = self._end_training()
        fit_psnr = self._training_psnr(corrections.__getitem__)
        records = {
            plate.shot: results.camera_record(plate, site, correction, held_out=False)
            for plate, correction in zip(self.trained, corrections, strict=True)
        }
        scene.requires_grad_(False)
        with results.showing(folder, self.scored) as show:
            for index, plate in enumerate(self.scored):
                page = self.exam.fetch(index)
                if not self.held_out:
                    correction = corrections[index * _HOLDOUT]
                else:
                    correction = aligned(training, lesson, page) if finished else Correction()
                comparison = Comparison.of(training, lesson, page, correction)
                record = results.camera_record(plate, site, correction, held_out=bool(self.held_out))
                records[plate.shot] = {**record, "psnr": comparison.psnr(), "ssim": comparison.ssim()}
                show(index, comparison)
            scene.requires_grad_()
            if folder:  # while the last views are written
                path, policy = folder / run_folder.RENDER, OutputPolicy(RENDER_KIND)
                later(partial(write_image, path, render_image(scene), policy))
                origin = results.export_splats(folder, training, site)
                results.write_cameras(folder, site, origin, sorted(records.values(), key=itemgetter("name")))
        psnr, ssim = (fmean(records[plate.shot][key] for plate in self.scored) for key in ("psnr", "ssim"))
        counts = {"views": len(self.trained), "held_out": len(self.held_out), "ranks": self.ranks.world_size}
        view = {"size": list(scene.size), "swing": site.swing(self.trained)}
        encoding = {"tone_curve": asdict(self.tone_curve)} if self.tone_curve else {}
        return {"psnr": psnr, "ssim": ssim, "fit_psnr": fit_psnr, **view, **counts, **encoding}
