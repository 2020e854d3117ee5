"""ICC colour profiles, which say what a picture's values mean."""

from renderkit.limits import MAX_PROFILE_BYTES

# Places in the header, from section 7.2 of ICC.1:2022.
_LENGTH, _SPACE, _SIGNATURE = slice(0, 4), slice(16, 20), slice(36, 40)


def profile_for(profile: bytes | None, channels: int) -> bytes | None:
    """The profile, if it is whole and describes this many channels; alpha may be one of them."""
    if not isinstance(profile, bytes) or profile[_SIGNATURE] != b"acsp":
        return None
    suits = profile[_SPACE] == (b"RGB " if channels >= 3 else b"GRAY")
    whole = int.from_bytes(profile[_LENGTH]) <= len(profile) <= MAX_PROFILE_BYTES
    return profile if suits and whole else None
