"""Training and verifying with a plan."""
