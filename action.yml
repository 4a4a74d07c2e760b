# Installs Simrun in a job on GitHub Actions; see docs/ci.md.
name: Install Simrun
description: Installs Simrun and its compilers, to test OpenMP offload programs on a runner with no GPU.

inputs:
  setup:
    description: >-
      Whether to install what is missing of clang, libomp, gfortran and Rust. That needs Debian or Ubuntu.
      With "false", the job must have Rust and its own compilers.
    default: "true"

outputs:
  prefix:
    description: The folder whose bin holds simrun, simcc, simcxx and simfc.
    value: ${{ steps.plan.outputs.prefix }}

runs:
  using: composite
  steps:
    - name: Install the compilers
      shell: bash
      env:
        SETUP: ${{ inputs.setup }}
      run: |
        case $SETUP in
          true) "$GITHUB_ACTION_PATH/scripts/setup" ;;
          false) ;;
          *) echo "::error::Simrun's input 'setup' must be true or false." && exit 2 ;;
        esac

    # The action's ref may be a branch that moves, so the cache's key is made from the source itself. A
    # build also needs a C library as new as the one that it was linked with.
    - name: Name this build
      id: plan
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        source=$(find Cargo.toml Cargo.lock runtime sim-plugin simrun vendor-plugins -type f -print0 |
          LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c 1-32)
        libc=$(getconf GNU_LIBC_VERSION)
        echo "key=simrun-${libc// /-}-$source" >>"$GITHUB_OUTPUT"
        echo "prefix=$RUNNER_TEMP/simrun" >>"$GITHUB_OUTPUT"

    - name: Look for it in the cache
      id: cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.plan.outputs.prefix }}
        key: ${{ steps.plan.outputs.key }}

    - name: Build Simrun
      if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      env:
        PREFIX: ${{ steps.plan.outputs.prefix }}
      run: |
        cd "$GITHUB_ACTION_PATH"
        cargo install --locked --path simrun --root "$PREFIX" --target-dir "$RUNNER_TEMP/simrun-build"
        rm -rf "$RUNNER_TEMP/simrun-build"

    # It is saved now, because a cache that waits for the end of the job is lost when a test fails.
    - name: Save it in the cache
      if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.plan.outputs.prefix }}
        key: ${{ steps.plan.outputs.key }}

    - name: Put it on PATH
      shell: bash
      env:
        PREFIX: ${{ steps.plan.outputs.prefix }}
      run: |
        "$PREFIX/bin/simrun" --version
        echo "$PREFIX/bin" >>"$GITHUB_PATH"
