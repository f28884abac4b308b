"""mxmm's benchmarks. From a checkout: `python -m benchmarks --help`."""
