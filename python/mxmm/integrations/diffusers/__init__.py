"""Loading and saving diffusers models, in mxmm's own dialect, which plain diffusers refuses."""

from mxmm.integrations.diffusers import quantizer  # noqa: F401  (teaches diffusers the method)
