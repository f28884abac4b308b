"""`mxmm quantize`, `mxmm inspect` and `mxmm compare`.

Each has a module with `main(args)`, which returns its figures, and `show`, which prints them.
"""
