#!/bin/sh
# Builds ./main for other GPUs too. Code for NVIDIA's needs ptxas, which an AMD build may lack. Code
# for AMD's needs ROCm's libraries, unless the flags do without them.
set -e
src=$(dirname "$0")
case $OFFLOAD_FLAGS in
*arch=sm_*-nogpulib*) before=gfx908 after=sm_75,sm_80,gfx1100 ;;
*arch=sm_*) before=sm_70 after=sm_75,sm_90 ;;
*) before=gfx908 after=gfx1100 ;;
esac
$CC --offload-arch=$before $OFFLOAD_FLAGS --offload-arch=$after "$src/main.c" -o main
