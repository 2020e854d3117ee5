"""A fit's configuration: flags, YAML and `--init` become one validated scene, and defaults fill in the rest.

An option is declared as a field of `FitSpec`. Nothing here imports torch.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.errors import InputError, suggestion
from renderkit.io.captures.formats import (
    has_poses,
    is_capture,
    needs_poses,
    not_a_capture_error,
    reject_unsupported_capture,
)
from renderkit.io.document import Document, Node
from renderkit.io.images.buffer import ImageBuffer
from renderkit.limits import MAX_COUNT
from renderkit.primitives import DEFAULT_CAPTURE_TYPE, DEFAULT_TYPE, TYPES, types_3d
from renderkit.scene.schema import FitSpec, LossSpec
from renderkit.scene.source import (
    FILE_OBJECT,
    SCENE_FILE,
    Overrides,
    SceneSource,
    expand_user,
    is_scene,
    read_source,
    source_from_document,
)
from renderkit.train.run.stored import StoredRun

if TYPE_CHECKING:
    from renderkit.train.data import Dataset

# The names of the objects that a bare image and a bare capture are fitted with.
IMAGE_OBJECT, CAPTURE_OBJECT = "picture", "capture"
# The overrides for the two options that choose the scene, and so are no keys of it.
TYPE_KEY, INIT_KEY = f"objects.{IMAGE_OBJECT}.type", "init"
CAPTURE_KEYS = (
    "holdout",
    "max_side",
    "sh_degree",
    "refine",
    "geometry",
    "depth_kind",
    "depth_weight",
    "normal_weight",
)

DEFAULT_HOLDOUT, DEFAULT_SH_DEGREE = 8, 3
DEFAULT_CAPTURE_LOSS = {"l1": 0.8, "ssim": 0.2}
DEFAULT_MAX_SIDE = {"cuda": 2048, "cpu": 640}
# A capture's steps a second, roughly, by which a fit that only time limits spaces its densifications.
STEPS_PER_SECOND = {"cuda": 1000, "cpu": 15}

# For an image: the steps on a GPU, and the pixel-steps within which a CPU takes at least the fewest.
_IMAGE_STEPS, _CPU_PIXEL_STEPS, _MIN_IMAGE_STEPS = 1000, 80_000_000, 100
_PIXELS_PER_PRIMITIVE, _PIXELS_PER_BOX, _ROWS_PER_PIXEL = 5.6, 96, 0.7
_MIN_IMAGE_COUNT, _MIN_BOXES = 2000, 64
# MVP's tiles start from the image, so they converge soon.
_MAX_BOX_STEPS = 400
# With `bpp`: the steps up to this many pixels. A larger image has fewer, as it falls out of the caches.
_CODEC_STEPS, _CODEC_PIXELS, _CODEC_STEPS_POWER = 1000, 768 * 512, 0.1

# For a capture, by device: the count for one megapixel of photos in all, and the most. It is a power law.
_CAPTURE_COUNT = {"cuda": (52_000, 4_000_000), "cpu": (15_000, 200_000)}
_COUNT_POWER, _MIN_CAPTURE_COUNT = 0.6, 1000
# About twice what a Gaussian takes while it is copied in a densification.
_BYTES_PER_PRIMITIVE = 4096
# Likewise, the views to train on for one photo, and the most.
_CAPTURE_VIEWS = {"cuda": (260, 30_000), "cpu": (80, 7000)}
_VIEWS_POWER, _MIN_CAPTURE_VIEWS = 0.85, 1000
# The fractions of that count and of those views that these types take.
_CAPTURE_FRACTIONS = {"spheres": (0.5, 0.5), "points": (0.5, 0.5), "mvp": (0.05, 0.3)}
# 3D Gaussians have the same laws, but count only the pixels on edges, and at least this fraction of all.
_GAUSSIAN_COUNT, _MIN_DETAIL = {"cuda": (125_000, 4_000_000), "cpu": (45_000, 200_000)}, 0.02
_GAUSSIAN_VIEWS, _GAUSSIAN_VIEWS_POWER = {"cuda": (430, 30_000), "cpu": (115, 7000)}, 0.68

_FROM_SCRATCH = "is for a fit of an image from scratch; `renderkit convert MODEL OUT.g2d` encodes a model"


class OptionError(InputError):
    """An option that does not suit the scene or the data. A command adds where it was given."""

    def __init__(self, keys: Sequence[str | int], problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, keys))}: {problem}")
        self.keys, self.problem = keys, problem


def fit_overrides(flag: str, *, type: str | None = None, init: Any = None, **options: Any) -> Overrides:
    """The options that were given, under their dotted names. `flag` formats an option's name for messages."""
    if unknown := sorted(options.keys() - FitSpec.model_fields.keys()):
        raise TypeError(f"unknown option {unknown[0]!r}{suggestion(unknown[0], FitSpec.model_fields)}")
    overrides = {
        f"fit.{key}": Node.from_data(value, flag.format(key.replace("_", "-") if flag[0] == "-" else key))
        for key, value in options.items()
        if value is not None
    }
    if type is not None:
        if type.lower() not in TYPES:
            raise InputError(f"{flag.format('type')}: unknown type {type!r}{suggestion(type, TYPES)}")
        overrides[TYPE_KEY] = Node(type.lower(), flag.format("type"))
    if init is not None:
        overrides[INIT_KEY] = Node(str(Path(init)), flag.format("init"))
    return overrides


def validate_options(**options: Any) -> FitSpec:
    """A `fit` block from a Python caller's keyword arguments. None stands for the default."""
    empty = Document(Node.from_data({"objects": {}}, "fit"))
    return source_from_document(empty, Path(), fit_overrides("{}", **options)).spec.fit


def describe_fit(target: Path | ImageBuffer, overrides: Overrides) -> SceneSource:
    """The scene to fit. A bare image or capture stands for the `init` model, or for one new object."""
    overrides = dict(overrides)
    init = overrides.pop(INIT_KEY, None)
    is_footage = isinstance(target, Path) and needs_poses(target)
    if isinstance(target, Path) and not is_footage:
        reject_unsupported_capture(target)
    if isinstance(target, Path) and (is_footage or is_capture(target)):
        source = _bare_target(target, CAPTURE_OBJECT, init, overrides)
    elif isinstance(target, Path) and is_scene(target):
        source = _scene_target(target, init, overrides)
    else:
        source = _bare_target(target, IMAGE_OBJECT, init, overrides)
    if capture_of(source):
        _check_for_capture(source)
    elif given := [key for key in CAPTURE_KEYS if getattr(source.spec.fit, key) is not None]:
        raise source.error(("fit", given[0]), "is for a capture, and this target is an image")
    if source.spec.fit.bpp:
        _check_for_bpp(source)
    if not needs_initialization(source):
        source.require_values()
    return source


def init_path(init: Node) -> Path:
    return Path(expand_user(init.value))


def needs_initialization(source: SceneSource) -> bool:
    """Whether the scene is one object with no values, which is then initialised from the target."""
    return [spec.has_values for spec in source.spec.objects.values()] == [False]


def capture_of(source: SceneSource) -> Path | None:
    """The fit's target, unless that is an image. A video or a folder of photos has yet to be posed."""
    if source.spec.fit.target is None:
        return None
    path = source.path(source.spec.fit.target)
    # The scene itself may lie in the capture's folder.
    if is_capture(path) or has_poses(path) or needs_poses(path):
        return path
    reject_unsupported_capture(path)
    if path.is_dir():
        raise not_a_capture_error(path)
    return None


def with_defaults(config: FitSpec, data: "Dataset", type: str | None, ranks: int = 1) -> FitSpec:
    """The options with the default steps and loss. `type` is that of a lone object, whose steps differ."""
    device, changes = data.device.type, dict[str, Any]()
    if not (data.target or "loss" in config.model_fields_set):
        changes["loss"] = LossSpec(**DEFAULT_CAPTURE_LOSS)
    if config.steps or config.time:
        return config.model_copy(update=changes)
    steps = _IMAGE_STEPS
    if not data.target:
        steps = capture_steps(len(data.train), type, device, ranks)
    elif config.bpp:
        size = max(math.prod(data.target.size) / _CODEC_PIXELS, 1)
        steps = round(_CODEC_STEPS * size**-_CODEC_STEPS_POWER / 50) * 50
    elif type and device == "cpu":
        affordable = round(_CPU_PIXEL_STEPS / math.prod(data.target.size) / 50) * 50
        steps = min(max(affordable, _MIN_IMAGE_STEPS), steps)
    if data.target and type == "mvp":
        steps = min(steps, _MAX_BOX_STEPS)
    return config.model_copy(update={**changes, "steps": steps})


def default_count(data: "Dataset", type: str) -> int:
    """The number of primitives that suits the data."""
    if not data.target:
        pixels = sum(camera.width * camera.height for camera in data.cameras)
        return capture_count(pixels, data.detail, type, data.device.type, data.device_memory)
    area = data.target.area
    if type == "hashgrid":
        return min(max(math.ceil(area * _ROWS_PER_PIXEL), _MIN_IMAGE_COUNT), MAX_COUNT)
    if type == "mvp":  # a tile has 8x8 voxels within its border
        return math.ceil(max(math.prod(data.target.size) / _PIXELS_PER_BOX, min(area / 8**2, _MIN_BOXES)))
    return math.ceil(max(area / _PIXELS_PER_PRIMITIVE, min(area, _MIN_IMAGE_COUNT)))


def capture_count(pixels: float, detail: float, type: str, device: str, memory: float) -> int:
    """The count for photos with this many pixels in all, of which the fraction `detail` lie on edges."""
    per_megapixel, most = _CAPTURE_COUNT[device]
    if type == "gaussians3d":
        pixels, (per_megapixel, most) = pixels * max(detail, _MIN_DETAIL), _GAUSSIAN_COUNT[device]
    count = max(per_megapixel * (pixels / 1e6) ** _COUNT_POWER, _MIN_CAPTURE_COUNT)
    return _two_digits(
        _CAPTURE_FRACTIONS.get(type, (1, 1))[0] * min(count, most, memory / _BYTES_PER_PRIMITIVE)
    )


def capture_steps(photos: int, type: str | None, device: str, ranks: int) -> int:
    (per_photo, most), power = _CAPTURE_VIEWS[device], _VIEWS_POWER
    if type == "gaussians3d":
        (per_photo, most), power = _GAUSSIAN_VIEWS[device], _GAUSSIAN_VIEWS_POWER
    views = min(max(per_photo * photos**power, _MIN_CAPTURE_VIEWS), most)
    return _two_digits(_CAPTURE_FRACTIONS.get(type or "", (1, 1))[1] * views / ranks)


def _two_digits(number: float) -> int:
    return max(int(float(f"{number:.2g}")), 1)


def _scene_target(path: Path, init: Node | None, overrides: Overrides) -> SceneSource:
    if path.is_dir() and not (path / SCENE_FILE).is_file():
        raise not_a_capture_error(path)
    if TYPE_KEY in overrides and overrides[TYPE_KEY].location != "--set":
        raise InputError(f"{overrides[TYPE_KEY].location}: is for an image; a scene names its own types")
    if init:
        raise InputError(
            f"{init.location}: is for an image or a capture; in a scene, give the object a `file`"
        )
    source = read_source(path, overrides)
    if source.spec.fit.target is None and source.spec.fit.bpp:
        raise source.error(("fit", "bpp"), _FROM_SCRATCH)
    if source.spec.fit.target is None:
        raise source.error(("fit",), "a scene to fit needs `fit.target`, the image or capture to match")
    return source


def _bare_target(
    target: Path | ImageBuffer, name: str, init: Node | None, overrides: Overrides
) -> SceneSource:
    kind, default_type = (
        ("an image", DEFAULT_TYPE) if name == IMAGE_OBJECT else ("a capture", DEFAULT_CAPTURE_TYPE)
    )
    if "fit.target" in overrides:
        raise InputError(
            f"{overrides['fit.target'].location}: fit.target is for a scene; this target is {kind}"
        )
    type = overrides.pop(TYPE_KEY, None)
    if isinstance(target, Path):
        overrides["fit.target"] = Node(str(target), "fit")
    if init and name == CAPTURE_OBJECT:
        overrides = StoredRun(init_path(init)).defaults() | overrides
    if init:
        return _init_scene(init, name, type, overrides)
    scene = Node.from_data({"objects": {name: {"type": default_type}}}, "fit")
    overrides = overrides | {f"objects.{name}.type": type} if type else overrides
    source = source_from_document(Document(scene), Path(), overrides)
    if len(source.spec.objects) > 1:
        raise source.error(("objects",), f"{kind} is fitted with one object, named {name!r}")
    return source


def _init_scene(init: Node, name: str, type: Node | None, overrides: Overrides) -> SceneSource:
    """The scene that `init` names, without any `fit` block of its own. A bare file's object gets `name`."""
    model = read_source(path := init_path(init))
    model.require_values()
    types = sorted({spec.type for spec in model.spec.objects.values()})
    if type and types != [type.value]:
        raise InputError(
            f"{type.location}: is {type.value}, but {path} holds {', '.join(types) or 'nothing'}"
        )
    root = model.document.root
    root = Node({key: node for key, node in root.value.items() if key != "fit"}, root.location)
    if list(objects := root.value["objects"].value) == [FILE_OBJECT]:
        root = root.replace_at(["objects"], Node({name: objects[FILE_OBJECT]}, root.location))
    return source_from_document(Document(root), model.folder, overrides)


def _check_for_bpp(source: SceneSource) -> None:
    """Refuses what a fit for a .g2d file cannot do, or chooses by itself."""
    fit, objects = source.spec.fit, source.spec.objects
    if capture_of(source):
        raise source.error(("fit", "bpp"), "is for an image; `renderkit convert` makes small files of splats")
    if not needs_initialization(source):
        raise source.error(("fit", "bpp"), _FROM_SCRATCH)
    ((name, spec),) = objects.items()
    if spec.type != DEFAULT_TYPE:
        raise source.error(("fit", "bpp"), f"a .g2d file holds {DEFAULT_TYPE}, not {spec.type}")
    if "cutoff" in spec.model_fields_set:
        raise source.error(("objects", name, "cutoff"), "is fixed in a .g2d file, so it does not go with bpp")
    reasons = {
        "count": "which chooses the count",
        "psnr": "which sets the size; `renderkit convert IMAGE OUT.g2d --psnr DB` finds the size for a PSNR",
        "loss": "which fits the l2 loss",
        "optimize": "which fits every array",
        **dict.fromkeys(("lr", "lr_final_factor"), "whose learning rates are under `fit.strategy`"),
    }
    for key, reason in reasons.items():
        if getattr(fit, key) != FitSpec.model_fields[key].default:
            raise source.error(("fit", key), f"does not go with bpp, {reason}")


def _check_for_capture(source: SceneSource) -> None:
    spec, initializes = source.spec, needs_initialization(source)
    kinds = ", ".join(types_3d())
    if not spec.is_3d or not spec.objects or (initializes and spec.camera):
        keys = ("camera",) if spec.camera else ("objects", *list(spec.objects)[:1], "type")
        raise source.error(keys, f"a capture brings its own cameras, and is fitted with one of {kinds}")
    if initializes and spec.image.size:
        raise source.error(("image", "size"), "comes from the photos; `fit.max_side` downscales those")
    if spec.fit.mask:
        raise source.error(("fit", "mask"), "is for an image; a capture's masks go in its folder `masks`")
    if spec.fit.geometry and all(one.type != DEFAULT_CAPTURE_TYPE for one in spec.objects.values()):
        type = next(iter(spec.objects.values())).type
        raise source.error(("fit", "geometry"), f"is for {DEFAULT_CAPTURE_TYPE}, not {type}")
    if spec.fit.sh_degree is not None and not any("harmonics" in one.ARRAYS for one in spec.objects.values()):
        type = next(iter(spec.objects.values())).type
        raise source.error(("fit", "sh_degree"), f"is for spherical harmonics, and the type {type} has none")
