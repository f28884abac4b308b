"""The engines of the `serving` suite, each in its own process, and their random weights."""
