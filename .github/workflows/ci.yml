# What is checked is defined under ci/: each job here runs one step of ci/test.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      steps: ${{ steps.list.outputs.steps }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: list
        run: |
          names=$(ci/test --list)
          steps=$(jq --raw-input --null-input --compact-output '[inputs] - ["hardware"]' <<<"$names")
          echo "steps=$steps" >>"$GITHUB_OUTPUT"

  check:
    name: ${{ matrix.step }}
    needs: list
    runs-on: ubuntu-latest
    # Debian has clang 22 and the HIP headers.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        step: ${{ fromJSON(needs.list.outputs.steps) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Each step builds dependencies in its own way, so each has its own cache of them.
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.step }}
          save-if: ${{ github.ref == 'refs/heads/main' }}
      # A code object is named by a hash of its sources, so an older cache still serves the others.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/moekit/kernels
          key: kernels-${{ matrix.step }}-${{ hashFiles('kernels-*/**', 'build/**', 'src/backend/**', 'ci/nvcc.txt') }}
          restore-keys: kernels-${{ matrix.step }}-
      - if: matrix.step == 'cli' || matrix.step == 'python' || matrix.step == 'vllm'
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: granite-3.1-1b-a400m-instruct
      - env:
          STEP: ${{ matrix.step }}
        run: |
          # The checkout belongs to the runner's user, and not to the container's.
          git config --global --add safe.directory "$PWD"
          ci/test "$STEP"
      - if: matrix.step == 'wheel'
        uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: target/wheels/*.whl
          if-no-files-found: error

  # These need a runner with Rust, and a repository variable NVIDIA_RUNNER or AMD_RUNNER that is
  # `true`. They never run for a pull request from a fork. Since one could edit this file, the
  # repository must also require approval of the workflows of all outside contributors.
  nvidia:
    if: >-
      vars.NVIDIA_RUNNER == 'true' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, sm90]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: MOEKIT_REQUIRE=cuda ci/test hardware

  amd:
    if: >-
      vars.AMD_RUNNER == 'true' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gfx1250]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: MOEKIT_REQUIRE=rocm ci/test hardware
