#!/bin/sh
# Builds ./main from an object, an archive whose code its kernel calls, and a shared library with an
# image of its own. The archive's second member could not be linked, and must be left out.
set -e
src=$(dirname "$0")
for name in main scale unused; do
    $CC $OFFLOAD_FLAGS -c "$src/$name.c" -o $name.o
done
ar rcs libscale.a scale.o unused.o
$CC $OFFLOAD_FLAGS -fPIC -shared "$src/sum.c" -o libsum.so
$CC $OFFLOAD_FLAGS main.o -L. -lscale -lsum -Wl,-rpath,'$ORIGIN' -o main
