"""Runs real clients against the server: `python -m tests.clients [pytest's options]`.

The checks are not named test_*, so that a plain `pytest` neither installs nor runs these programs.
"""

import sys
from pathlib import Path

import pytest

checks = sorted(map(str, Path(__file__).parent.glob("check_*.py")))
sys.exit(pytest.main([*checks, "-v", *sys.argv[1:]]))
