"""The job file: its schema, loading and writing."""
