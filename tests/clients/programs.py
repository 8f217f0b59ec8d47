"""Installs pinned clients under build/, and runs them away from the user's own files and settings."""

import os
import subprocess
import sys
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / "build" / "clients"


def from_npm(package, version, executable):
    """`executable` is inside the linux-x64 package that comes with `package`, so no install script has to run."""
    prefix = INSTALLED / f"{package.rpartition('/')[2]}-{version}"
    program = prefix / "node_modules" / executable
    if not program.exists():
        options = ["--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *options, f"{package}@{version}"], check=True)
    return program


def from_pypi(package, version):
    environment = INSTALLED / f"{package}-{version}"
    program = environment / "bin" / package
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin" / "pip", "install", "--quiet", f"{package}=={version}"], check=True)
    return program


def run(command, folder, environment, timeout=240, may_fail=False):
    """With an empty HOME and a scratch working directory, both inside `folder`. Returns the standard output."""
    home, scratch = folder / "home", folder / "scratch"
    home.mkdir(exist_ok=True)
    scratch.mkdir(exist_ok=True)
    result = subprocess.run(
        command,
        cwd=scratch,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert may_fail or result.returncode == 0, f"{command[0]} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout
