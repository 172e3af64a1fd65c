"""The spec of a job's code, and the bundle that is generated from it."""
