"""ComfyUI's and Black Forest Labs' single files.

`reading` finds a file's packed weights, in the layout that `layouts` tells. `placing` follows
their rows through diffusers' conversion of keys, and `loading` has the ways in.
"""
