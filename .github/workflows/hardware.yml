# Runs the bundle on real GPUs; see docs/gpus.md.
#
# No pull request triggers it, since a fork's code would then run on the self-hosted machines.
name: Hardware

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: hardware-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the compilers
        run: scripts/setup --tests
      - name: Build the bundles
        env:
          NVIDIA_ARCH: ${{ vars.NVIDIA_ARCH || 'sm_90' }}
          AMD_ARCH: ${{ vars.AMD_ARCH || 'gfx90a' }}
        run: |
          cargo run --release -p simrun-bundle -- build "$NVIDIA_ARCH" --output nvidia.tar.gz
          cargo run --release -p simrun-bundle -- build "$AMD_ARCH" --output amd.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: bundles
          path: "*.tar.gz"
          retention-days: 3

  run:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        vendor: [nvidia, amd]
    runs-on: [self-hosted, linux, x64, "${{ matrix.vendor }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: bundles
          path: ${{ runner.temp }}
      - name: Run the bundle
        working-directory: ${{ runner.temp }}
        env:
          VENDOR: ${{ matrix.vendor }}
          LLVM_DIR: ${{ vars.LLVM_DIR }}
          # AMD GPUs offer unified shared memory only with this.
          HSA_XNACK: "1"
        run: |
          tar -xzf "$VENDOR.tar.gz"
          bundle/simrun-bundle run --output results ${LLVM_DIR:+--llvm "$LLVM_DIR"}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.vendor }}
          path: ${{ runner.temp }}/results
