"""The table of phrases that runs of formats 1 and 2 decode with, under its released names."""

from older.aids import ANY, BARRED, Phrases, count_triples, key

__all__ = ["ANY", "BARRED", "Phrases", "count_triples", "key"]
