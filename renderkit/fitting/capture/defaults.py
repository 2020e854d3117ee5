"""How much work a capture gets unless the user says. It grows with the photos' number and size."""

import math

import torch

# By the type of device: photos are shrunk to this many pixels along their longer side.
_MAX_SIDE = {"cuda": 2048, "cpu": 640}
# The items for one megapixel of photos in all, and the most. The count goes with a power of the megapixels.
_COUNT = {"cuda": (52_000, 4_000_000), "cpu": (15_000, 200_000)}
_COUNT_POWER, _LEAST_COUNT = 0.6, 1000
# About twice what a Gaussian takes while it is copied in a growth.
_BYTES_PER_ITEM = 4096
# The views to train on for one photo, and the most. They go with a power of the number of photos.
_VIEWS = {"cuda": (260, 30_000), "cpu": (80, 7000)}
_VIEWS_POWER, _LEAST_VIEWS = 0.85, 1000
# About how many steps a second, by which a fit that only time limits spaces its growth.
_PACE = {"cuda": 1000, "cpu": 15}


def max_side(device: torch.device) -> int:
    return _MAX_SIDE[device.type]


def memory_of(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf


def count(pixels: int, share: float, device: torch.device, memory: float) -> int:
    each, most = _COUNT[device.type]
    suited = max(each * (pixels / 1e6) ** _COUNT_POWER, _LEAST_COUNT)
    return _rounded(share * min(suited, most, memory / _BYTES_PER_ITEM))


def steps(photos: int, share: float, ranks: int, device: torch.device) -> int:
    each, most = _VIEWS[device.type]
    return _rounded(share * min(max(each * photos**_VIEWS_POWER, _LEAST_VIEWS), most) / ranks)


def steps_within(seconds: float, device: torch.device) -> int:
    return math.ceil(seconds * _PACE[device.type])


def _rounded(number: float) -> int:
    return max(int(float(f"{number:.2g}")), 1)
