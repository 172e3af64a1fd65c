"""Measuring what the cost model predicts: the hardware, timed runs, and a dry run's memory."""
