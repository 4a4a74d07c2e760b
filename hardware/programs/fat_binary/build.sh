#!/bin/sh
# Builds ./main for other GPUs too. Code for NVIDIA's needs ptxas, which an AMD build may lack. Code
# for AMD's needs ROCm's libraries, which clang 19 can do without.
set -e
src=$(dirname "$0")
case "$CC $OFFLOAD_FLAGS" in
clang-19*arch=sm_*) before=gfx908 after='sm_75,sm_80,gfx1100 -nogpulib -lomptarget.devicertl' ;;
*arch=sm_*) before=sm_75 after=sm_80,sm_86 ;;
*) before=gfx908 after=gfx1100 ;;
esac
$CC --offload-arch=$before $OFFLOAD_FLAGS --offload-arch=$after "$src/main.c" -o main
