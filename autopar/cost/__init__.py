"""The step time and peak memory of plans, one at a time or in arrays."""
