name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build
        run: make wheel
      - name: Try the wheel from Python and from C
        run: |
          pip install --no-index --find-links dist tensorshm
          pip install numpy
          python examples/python/demo.py
          python -m tensorshm --cflags --libs | xargs cc examples/c/feed.c -o feed
          python -c 'import numpy, tensorshm; tensorshm.connect().put("a", {"x": numpy.eye(3)})'
          ./feed a x rows
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.arch }}
          path: dist/*.whl
