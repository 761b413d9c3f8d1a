name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings "__version__ = \"${GITHUB_REF_NAME#v}\"" mc2emu/_version.py
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install 'cibuildwheel>=3,<4'
      - run: cibuildwheel --platform linux --archs ${{ matrix.arch }} --output-dir wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.arch }}
          path: wheels/*.whl
