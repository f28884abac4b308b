"""The public functions: they check their arguments, and fit them to the ops."""
