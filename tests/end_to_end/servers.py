"""Real `ktlite serve` processes on free loopback ports."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

# A server has a session of its own, so nothing else would end it when the tests are killed. This is util-linux's
# program, because `die_with_parent` would have to run as `preexec_fn`, which is unsafe in a process with threads.
_ENDS_WITH_CALLER = ("setpriv", "--pdeathsig", "TERM")


class Server:
    def __init__(self, arguments, folder, environment):
        self._log, self.temporary = folder / "log", folder / "tmp"
        self.temporary.mkdir()
        command = [*_ENDS_WITH_CALLER, sys.executable, "-m", "ktlite", "serve", "--port", "0", *map(str, arguments)]
        environment = {**os.environ, "KTLITE_API_KEY": "", "TMPDIR": self.temporary, **environment}
        with self._log.open("wb") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, env=environment)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for(r"Ready to serve at (\S+)")[1]

    @property
    def scheduler(self):
        return psutil.Process(int(self.wait_for(r"Starting the scheduler, with pid (\d+)")[1]))

    @property
    def pools(self):
        return [child for child in self.scheduler.children() if "cpu_experts.pool" in _or_gone(child.cmdline)]

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def http(self, **options):
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False, **options)

    def metrics(self):
        with self.http() as http:
            lines = [line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines() if line[0] != "#"]
        return {name: float(value) for name, value in lines}

    def wait_for(self, pattern, seconds=500):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            assert not ended and time.monotonic() < deadline, f"{pattern!r} is not in the log:\n{self.log}"
            time.sleep(0.05)

    @contextmanager
    def leaving_nothing(self):
        """The block ends the server. Shared memory has no name, so it goes with the last process."""
        family = self.family()
        yield
        self.process.wait(30)
        wait_until(lambda: all(_or_gone(each.status) in ("", psutil.STATUS_ZOMBIE) for each in family))
        assert not list(self.temporary.glob("ktlite*"))


@contextmanager
def serving(*arguments, **environment):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(arguments, Path(folder), environment)
        try:
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(30)
            finally:
                server.process.kill()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


def _or_gone(question):
    with suppress(psutil.NoSuchProcess):
        return question()
    return ""
