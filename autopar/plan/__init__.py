"""What a plan is, which plans are legal, and where they put each parameter."""
