name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
      - run: .venv/bin/pytest -m slow

  installed:
    # Python prefers the clone's sources to an installed copy, and those have no compiled kernels.
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - run: python -m mlx_spec generate --model smollm2-135m --backend cpu -p Hello -m 8

  macos:
    strategy:
      fail-fast: false
      matrix:
        # Only macOS 26 has Metal 4, in which the matmul for M5 is written.
        runner: [macos-15, macos-26]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      # A hosted runner's virtual GPU compiles and runs Metal kernels, but its timings mean nothing.
      - run: uv run mlx-spec doctor --strict
      - run: uv run pytest -m metal
        if: ${{ !cancelled() }}
      - run: uv run pytest -m "not metal"
        if: ${{ !cancelled() }}
