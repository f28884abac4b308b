"""The parts of the `mxmm` command."""
