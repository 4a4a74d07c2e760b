# Tests a CMake project's offload code on a runner with no GPU. Copy it to .github/workflows/, and replace
# OWNER/simrun@COMMIT with the repository and the commit of the Simrun that it should use.
name: Offload tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: OWNER/simrun@COMMIT
      - name: Install CMake
        run: |
          apt-get update
          apt-get install -y --no-install-recommends cmake

      - name: Build the project
        run: |
          cmake -B build -DCMAKE_C_COMPILER=simcc -DCMAKE_CXX_COMPILER=simcxx -DCMAKE_BUILD_TYPE=Debug
          cmake --build build --parallel "$(nproc)"
      - name: Run this job's share of the tests
        env:
          OMP_TARGET_OFFLOAD: mandatory
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        run: simrun exec -- ctest --test-dir build --output-on-failure -I "$SHARD,,$SHARDS"
