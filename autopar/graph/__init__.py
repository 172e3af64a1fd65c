"""A model read into layer kinds, parameter roles and op profiles."""
