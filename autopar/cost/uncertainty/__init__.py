"""How far a real run may lie from its estimate: the chance that a plan fits, and the range of its time."""
