import os
import shutil
import subprocess
import sys
from pathlib import Path

import cpu_experts

USE_THE_CACHE = """
from cpu_experts.pool.team import create_signals, set_mode
set_mode(create_signals(), 0)
print(len(set_mode.stats.cache_hits))
"""


def test_an_install_that_cannot_be_written_caches_by_source_in_the_users_folder(tmp_path):
    package = tmp_path / "cpu_experts"
    shutil.copytree(Path(cpu_experts.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__pycache__").touch()  # a file in the folder's place stops even root
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}

    def cache_hits():
        return int(subprocess.check_output([sys.executable, "-c", USE_THE_CACHE], cwd=tmp_path, env=environment))

    assert [cache_hits(), cache_hits()] == [0, 1]
    with (package / "intrinsics.py").open("a") as another_file:
        another_file.write("\n")
    assert cache_hits() == 0
