# A GitHub Actions workflow, which GitHub runs once it lies in .github/workflows. It builds the files
# and tries each wheel. For a tag it then drafts a release with them. Nothing goes to an index.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - name: The tag names this version
        if: github.ref_type == 'tag'
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" python/mxmm/__init__.py
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/release
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          if-no-files-found: error

  try:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        torch: ["torch==2.11.0", "torch"]
    container: python:${{ matrix.python }}-slim # which has no compiler
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - shell: bash
        env:
          PYTHON: ${{ matrix.python }}
          TORCH: ${{ matrix.torch }}
        run: .ci/try-wheel dist/*-"cp${PYTHON/./}"-*.whl "$TORCH"

  draft:
    needs: try
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." dist/*
