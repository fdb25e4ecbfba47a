"""One converter per framework."""
