"""Getting the model's files, and refusing what can be refused before the scheduler starts."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import msgspec

from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.engine import rehearsal
from ktlite.errors import ConfigError, KtliteError
from ktlite.launch.sockets import socket_folder
from ktlite.models import check_config, family_of, open_model
from ktlite.waiting import waiting


def obtain_model(config: Config) -> Path:
    if config.cache_dir and os.path.isfile(cache := Path(config.cache_dir).expanduser()):  # noqa: PTH113 (never raises)
        raise ConfigError(f"The cache folder {cache} is a file. Name a folder, or a path that does not exist yet.")
    with waiting("Looking at the model's files"):
        path = locate(config.model, family_of, before_weights=partial(_rehearse, config))
        # A broken file need not wait for torch to be imported.
        checkpoint = open_model(path, draft=config.draft)
        check_config(checkpoint)
        _ = checkpoint.tensors
    return path


def _rehearse(config: Config) -> None:
    """A download can take hours, so plan first. That needs torch, which this process does without."""
    with socket_folder() as scratch, waiting("Checking that the model will fit"):
        result = subprocess.run(
            [sys.executable, "-P", "-m", rehearsal.__name__, str(os.getpid())],
            input=msgspec.json.encode(config),
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(scratch)},
            start_new_session=True,  # Ctrl-C is for its parent, with which it dies
            check=False,
        )
    if result.returncode:
        raise KtliteError(
            result.stdout.decode() or f"The plan for {config.model} ended with status {result.returncode}."
        )
