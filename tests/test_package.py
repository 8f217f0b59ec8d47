"""What users install: the wheel, and the dependencies that it declares."""

import ast
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from ktlite.tools.synthetic import write_checkpoint

ROOT = Path(__file__).parents[1]
PACKAGES = {"ktlite", "cpu_experts", "gpu_attention"}

SCRIPT = """
import sys

import ktlite
import server

with ktlite.LLM(sys.argv[1], device="cpu", cpu_threads=1, max_model_len=256) as llm:
    print(llm.generate("w500 w501", max_tokens=2).text, server.OWNER, ktlite.__file__, sep="\\n")
"""


def source_files():
    """By their paths in an installation."""
    folders = {name: ROOT / name for name in PACKAGES} | {"ktlite/server": ROOT / "server"}
    return {
        f"{name}/{file.relative_to(folder)}": file
        for name, folder in folders.items()
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


def build(kind, source, out):
    """Calls the build backend as pip does, but with the setuptools that is installed."""
    code = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-I", "-c", code, out], cwd=source, check=True)
    [built] = out.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, because building leaves files behind, and would pack those of an earlier build."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    folder = tmp_path_factory.mktemp("checkout")
    for name in (*PACKAGES, "server", "tests", "configs", "docs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    return build("wheel", checkout, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_our_three_packages_whole_and_no_other(wheel):
    names = contents(wheel).keys()
    assert {name.partition("/")[0] for name in names} == PACKAGES
    assert {"ktlite/server/app.py", "ktlite/profile/report/page.html", "ktlite/profile/report/page.css"} <= names
    assert names == source_files().keys()


def test_the_sdist_builds_the_same_wheel(checkout, wheel, tmp_path):
    with tarfile.open(build("sdist", checkout, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    [source] = (tmp_path / "unpacked").iterdir()
    assert contents(build("wheel", source, tmp_path / "wheel")) == contents(wheel)


def test_a_script_with_a_server_py_beside_it_uses_the_wheel(wheel, tmp_path, monkeypatch):
    installed, project = tmp_path / "installed", tmp_path / "project"
    shutil.unpack_archive(wheel, installed, "zip")
    for cache in ROOT.glob("cpu_experts/**/__pycache__"):  # numba's code for the same source, if other tests made it
        shutil.copytree(cache, installed / cache.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pyc", "*.tmp*"))
    project.mkdir()
    (project / "server.py").write_text("OWNER = 'the user'")
    (project / "script.py").write_text(SCRIPT)
    model = write_checkpoint(tmp_path / "model", layers=1, experts=8)
    monkeypatch.setenv("PYTHONPATH", str(installed))
    output = subprocess.check_output([sys.executable, "script.py", model], cwd=project, text=True)
    assert output.strip().splitlines() == ["w502 w503", "the user", str(installed / "ktlite/__init__.py")]


def test_the_servers_own_process_starts_without_torch():
    """It would take seconds and hundreds of megabytes, and only the scheduler needs it."""
    script = "import sys, ktlite.cli, ktlite.launch.serve; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_the_dependencies_are_just_what_the_source_imports():
    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    files = [file for file in source_files().values() if file.suffix == ".py"]
    modules = {module.partition(".")[0] for file in files for module in imported_modules(file)}
    distributions = packages_distributions()
    imported = {canonical(distributions[module][0]) for module in modules - PACKAGES - sys.stdlib_module_names}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert imported == set(map(canonical, declared))
