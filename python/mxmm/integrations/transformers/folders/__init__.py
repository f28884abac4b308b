"""What the `mxmm` command needs of transformers and the hub, to work from folder to folder.

`streaming` packs a model into files as it loads, `companions` finds the files that go with it,
`outline` has a hub checkpoint's headers without its weights, and `tokens` prepares texts.
"""
