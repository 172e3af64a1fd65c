"""Filling and saving the parts of tensors that ranks hold."""
