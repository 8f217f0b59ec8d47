"""The front end's thread for the profile. It alone touches the ledger and the file."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ktlite.messages import FirstProfile, Steps
from ktlite.profile.files import write_profile
from ktlite.profile.format import ProfileError, decode, encode
from ktlite.profile.ledger import Ledger
from ktlite.profile.report.costs import DecodeSeconds

log = logging.getLogger(__name__)

_SAVE_EVERY_S = 30
_REPLAY_SHARE = 0.1  # of the time, however often a profile is asked for


class Keeper:
    def __init__(self, first_profile: FirstProfile) -> None:
        self._ledger = Ledger(decode(first_profile.profile, "The scheduler's profile"))
        self._path = Path(first_profile.path) if first_profile.path else None
        self._thread = ThreadPoolExecutor(1, "profile")
        self._saved_steps = self._replayed_steps = 0
        self._next_save = self._next_replay = 0.0
        self._complaint = ""
        self.seconds = DecodeSeconds(0, 0, 0, 0)  # any thread may read this

    def add(self, steps: Steps) -> None:
        self._thread.submit(self._add, steps).add_done_callback(_log_failure)

    def save_if_due(self) -> None:
        if self._path and time.monotonic() > self._next_save:
            self._thread.submit(self._save).add_done_callback(_log_failure)

    def profile(self) -> Future[bytes]:
        return self._thread.submit(self._encode)

    def close(self) -> None:
        self._thread.shutdown()
        self._next_replay = 0
        self._save()

    def _add(self, steps: Steps) -> None:
        self._ledger.add(steps)
        self.seconds = DecodeSeconds.of(self._ledger.profile)

    def _encode(self) -> bytes:
        self._replay_if_due()
        return encode(self._ledger.profile)

    def _replay_if_due(self) -> None:
        started = time.monotonic()
        steps = self._ledger.profile.run.steps
        if steps > self._replayed_steps and started > self._next_replay:
            self._ledger.predict()
            self._replayed_steps = steps
            self._next_replay = started + (time.monotonic() - started) / _REPLAY_SHARE

    def _save(self) -> None:
        """A run that has decoded nothing leaves the last one's file alone."""
        profile = self._ledger.profile
        if not self._path or profile.run.steps == min(self._saved_steps, self._replayed_steps):
            return
        self._next_save = time.monotonic() + _SAVE_EVERY_S
        self._replay_if_due()
        try:
            write_profile(self._path, profile)
            self._saved_steps = profile.run.steps
            self._complaint = ""
        except ProfileError as error:
            if str(error) != self._complaint:
                log.warning("The profile is not being saved. %s", error)
            self._complaint = str(error)


def _log_failure(work: Future[None]) -> None:
    if error := work.exception():
        log.error("The profile could not be brought up to date", exc_info=error)
