"""Real `ktlite serve` processes on free loopback ports."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path


class Server:
    def __init__(self, arguments, log):
        self._log = log
        with log.open("wb") as file:
            command = [sys.executable, "-m", "ktlite", "serve", "--port", "0", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for(r"Ready to serve at (\S+)")[1]

    def wait_for(self, pattern, seconds=500):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not ended and time.monotonic() < deadline, f"{pattern!r} is not in the log:\n{self.log}"
            time.sleep(0.05)


@contextmanager
def serving(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(arguments, Path(folder) / "log")
        try:
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(30)
            finally:
                server.process.kill()
