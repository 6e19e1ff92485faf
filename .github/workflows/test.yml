name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      # Pinned, so that a new release's lints cannot fail an unrelated change.
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/batchnorm
          key: test-${{ env.RUSTUP_TOOLCHAIN }}-${{ hashFiles('Cargo.lock', 'xtask/requirements/*') }}
      # The script installs what is missing only if it is root.
      - run: >-
          sudo apt-get update && sudo apt-get install --yes --no-install-recommends
          openmpi-bin libopenmpi-dev libclang-dev
          valgrind qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - run: .ci/run ${{ github.event_name == 'schedule' && '--full' || '' }}

  # The default features need nothing but Rust. The Linux and macOS machines on Arm run NEON.
  default-features:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      # The oldest that is supported.
      RUSTUP_TOOLCHAIN: "1.94"
    steps:
      # The doctests reach the manual through a link.
      - run: git config --global core.symlinks true
      - uses: actions/checkout@v5
      - run: rustup toolchain install ${{ env.RUSTUP_TOOLCHAIN }} --profile minimal
      - run: >-
          cargo test --locked --no-fail-fast
          --package batchnorm --package batchnorm-core --package batchnorm-cpu
