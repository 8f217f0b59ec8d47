"""The page allocator and the prefix cache over three tiers: the device, RAM and a folder. It knows no model."""

from ktlite.cache.index import SnapshotKind
from ktlite.cache.keys import PAGE_TOKENS, PrefixKeys
from ktlite.cache.prefix_cache import Hit, Match, PrefixCache
from ktlite.cache.tiers import Tiers

__all__ = ["PAGE_TOKENS", "Hit", "Match", "PrefixCache", "PrefixKeys", "SnapshotKind", "Tiers"]
