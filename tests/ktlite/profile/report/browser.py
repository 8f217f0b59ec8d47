"""Headless Chromium, driven through its DevTools pipe."""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe"


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._session = process, itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            message = json.loads(bytes(iter(lambda: ord(self._process.stdout.read(1)), 0)))
            if message.get("id") == request["id"]:
                return message.get("result", {})

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True).get("result", {}).get("value")

    def wait_for(self, words):
        deadline = time.monotonic() + 60
        while words not in (text := self.evaluate("document.body.innerText") or ""):
            assert time.monotonic() < deadline, f"{words!r} is not on the page:\n{text}"
            time.sleep(0.05)
        return text

    def submit(self, text):
        self.evaluate("{ const box = document.querySelector('input'); box.focus(); box.select() }")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])


@contextmanager
def browsing(url):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags = [*FLAGS.split(), f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # The pipe is descriptors 3 and 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                tab = Tab(process)
                tab.call("Page.navigate", url=url)
                yield tab
            finally:
                process.terminate()
