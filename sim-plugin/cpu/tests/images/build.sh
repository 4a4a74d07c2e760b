#!/bin/sh
# Builds the libraries that carry the tests' images, in the current directory.
set -e
src=$(dirname "$0")
libomp=$(dirname "$(clang-19 -print-resource-dir)")/..
common="-O1 -fPIC -shared -Wl,-rpath,$libomp -Wl,-rpath,\$ORIGIN -L."
offload="$common -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu -Xoffload-linker -z -Xoffload-linker undefs"
for name in serial parallel provider prying; do clang-19 $offload "$src/$name.c" -o "lib$name.so"; done
clang-19 $offload -fuse-ld=lld "$src/provider.c" -o libprovider_lld.so
clang++-19 $offload -Wl,-z,pack-relative-relocs "$src/objects.cpp" -o libobjects.so
clang-19 $common "$src/plain.c" -lprovider -o libplain.so
clang-19 $offload "$src/user.c" -lprovider -lplain -o libuser.so
clang-19 $common -fopenmp "$src/host.c" -o libhost.so
