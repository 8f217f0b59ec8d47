"""Every setting, in one typed config. A TOML file fills it, and flags win over the file."""

from ktlite.config.reading import load_config
from ktlite.config.settings import DEFAULT_MODEL, SERVE_ONLY, Config, Pool, Promotion

__all__ = ["DEFAULT_MODEL", "SERVE_ONLY", "Config", "Pool", "Promotion", "load_config"]
