"""The page allocator and the prefix cache over three tiers: the device, RAM and a folder. It knows no model."""

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.engine.cache.index import SnapshotKind
from ktlite.engine.cache.keys import PrefixKeys
from ktlite.engine.cache.prefix_cache import Hit, Match, PrefixCache
from ktlite.engine.cache.tiers import Tiers

__all__ = ["PAGE_TOKENS", "Hit", "Match", "PrefixCache", "PrefixKeys", "SnapshotKind", "Tiers"]
