"""The profile's file. Only a profile of the same model is ever replaced."""

import hashlib
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ktlite.profile.format import Profile, ProfileError, Shape, Usage, decode, encode

log = logging.getLogger(__name__)

_MOST_BYTES = 64 << 20  # a profile has under 1 MB, and the name may be that of a file of weights


def read_profile(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            return decode(file.read(_MOST_BYTES), path)
    except OSError as error:
        raise ProfileError(f"Cannot read the profile {path}: {error.strerror}.") from None


def own_profile(path: Path, shape: Shape) -> Path:
    """`path`, unless another model's profile is there. This model's then lies beside it, so that both go on."""
    with suppress(ProfileError, OSError):  # `earlier_usage` says what is wrong with any other file
        if path.is_file() and (other := read_profile(path).shape) != shape:
            own = path.with_stem(f"{path.stem}-{hashlib.sha256(str(shape).encode()).hexdigest()[:8]}")
            log.info("%s is the profile of %s, so this model's is kept in %s", path, other, own.name)
            return own
    return path


def earlier_usage(path: Path | None, shape: Shape) -> Usage:
    """What the file has counted so far. Refuses a file that may not be replaced, or that could not be written."""
    if path is None:
        return _no_usage(shape)
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)):  # noqa: PTH112 (never raises)
        raise ProfileError(f"Cannot keep a profile in {path.parent}: it is not a folder that may be written to.")
    try:
        if path.exists() and not path.is_file():
            raise ProfileError(f"{path} is not a regular file.")
        if not path.exists() or not path.stat().st_size:
            return _no_usage(shape)
        if (profile := read_profile(path)).shape != shape:
            raise ProfileError(f"{path} is the profile of another model: {profile.shape}. This one is {shape}.")
    except (ProfileError, OSError) as error:
        raise ProfileError(f"{error} It was left as it is. Move it away, or give --profile another file.") from None
    return profile.usage


def write_profile(path: Path, profile: Profile) -> None:
    """Atomically, and for its owner's eyes only."""
    earlier_usage(path, profile.shape)  # something else may have been put there since start-up
    try:
        descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(encode(profile))
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise ProfileError(f"Cannot write the profile {path}: {error.strerror}.") from None


def _no_usage(shape: Shape) -> Usage:
    layers = range(shape.layers)
    return Usage(tokens=0, counts=[[0] * shape.experts for _ in layers], resident=[[] for _ in layers])
