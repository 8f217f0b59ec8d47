"""Attention and what it remembers: windows, pages, compressed entries and the indexer."""
