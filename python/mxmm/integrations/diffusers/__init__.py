"""Loading and saving diffusers models, in mxmm's own dialect, which plain diffusers refuses."""
