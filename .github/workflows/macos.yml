# A hosted runner's virtual GPU compiles and runs Metal kernels, but its timings mean nothing, and it cannot load tensor
# operations. So the kernels for an M5 are only compiled here.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  first-command:
    # A runner has 7 GB of memory, so the command gets Qwen3.5-4B and its drafter.
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26, xcode-27]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash # This also fails a step whose output goes through `tee`.
    steps:
      - uses: actions/checkout@v4
      - name: Run the README's first command with only Apple's programs on the path
        run: |
          awk '/^```/ { if (inside) exit; inside = 1; next } inside' README.md > first-command.sh
          PATH=/usr/bin:/bin:/usr/sbin:/sbin zsh first-command.sh 2>&1 | tee first-command.log
          grep -q " on metal" first-command.log
      - run: .venv/bin/mlx-spec doctor --strict --json | tee doctor.json
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.runner }}
          path: |
            first-command.log
            doctor.json

  tests:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26]
        marks: [metal, not metal and not slow]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run pytest -m "${{ matrix.marks }}"

  sources:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run python -m bench.metal_sources "$RUNNER_TEMP/weights" sources
      - uses: actions/upload-artifact@v4
        with:
          name: sources
          path: sources

  compile:
    # MLX chooses the version of Metal by that of macOS.
    needs: sources
    strategy:
      fail-fast: false
      matrix:
        include:
          - { metal: "3.1", macos: "14.0", chips: m2 m4, runner: macos-26 }
          - { metal: "3.2", macos: "15.0", chips: m2 m4, runner: macos-26 }
          - { metal: "4.0", macos: "26.2", chips: m2 m4 m5-macos-26.2, runner: macos-26 }
          - { metal: "4.0", macos: "26.4", chips: m5, runner: macos-26 }
          - { metal: "4.1", macos: "27.0", chips: m2 m4 m5, runner: xcode-27 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: sources
      - run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Compile every specialization
        run: |
          find ${{ matrix.chips }} -name '*.metal' -print0 | xargs -0 -t -n 1 -P 3 \
            xcrun metal -std=metal${{ matrix.metal }} -mmacosx-version-min=${{ matrix.macos }} \
            -fno-fast-math -I include -c -o /dev/null
