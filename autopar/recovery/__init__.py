"""Stepping down to a safer plan when a run lacks memory, and telling its study how the run went."""
