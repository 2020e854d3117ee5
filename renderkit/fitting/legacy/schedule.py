"""Loading a checkpoint of renderkit 0.1.0, whose values may have been fitted to a misread target."""

import warnings
from collections.abc import Callable, Sequence

from torch import Tensor

from renderkit.fitting.checkpoint import Record
from renderkit.primitives.stepper import Stepper

# In dB. The log's last score is some steps old, and one above the second is lost in rounding to 8 bits.
_MAX_DROP, _MAX_COMPARED = 2.0, 45.0
# Values that score less are a poor start, as the items lie where the target is not and will grow no more.
_MIN_KEPT = 20.0


def load_legacy_state(
    stepper: Stepper,
    state: dict[str, Tensor],
    log: Sequence[Record],
    psnr: Callable[[], float],
    *,
    emissive: bool,
) -> bool:
    """Loads the state into a new stepper. Returns whether the schedule is to begin again, with a warning.

    It is if the values score far less than they did, or poorly on an `emissive` target, whose light that
    release could not fit with every type.
    """
    initial = {name: tensor.clone() for name, tensor in stepper.state_dict().items()}
    stepper.load_state_dict(state)
    stepper.publish()
    restored = psnr()
    has_dropped = bool(log) and restored < min(log[-1]["psnr"], _MAX_COMPARED) - _MAX_DROP
    if (has_dropped or emissive) and restored < _MIN_KEPT:
        stepper.load_state_dict(initial)
        origin = "the start values"
    elif has_dropped:
        origin = "the checkpoint's values"
    else:
        return False
    warnings.warn(
        f"the checkpoint scores {restored:.1f} dB, as renderkit 0.1.0 read or rendered its inputs "
        f"otherwise; the fit takes all its steps again, from {origin}",
        stacklevel=2,
    )
    return True
