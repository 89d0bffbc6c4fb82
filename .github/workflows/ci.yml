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

  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      # A hosted runner's virtual GPU compiles Metal but lacks SIMD-group matrices. So the report shows
      # which kernels compile, and the tests that need them to run are left out.
      - run: uv run mlx-spec doctor
      - run: uv run pytest -m "not metal"
