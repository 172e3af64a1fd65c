"""Applying a plan to a model."""
