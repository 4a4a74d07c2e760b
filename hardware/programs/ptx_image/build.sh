#!/bin/sh
# Builds ./main with PTX as its image: a stand-in for nvlink hands over what ptxas was given.
set -e
src=$(dirname "$0")
mkdir -p temps/bin
cd temps
cat >bin/nvlink <<'END'
#!/bin/sh
while [ "$1" != -o ]; do shift; done
cp ./*.nvptx64*.s "$2"
END
chmod +x bin/nvlink
toolkit=$(dirname "$(command -v ptxas)")/..
ln -s "$toolkit/include" "$toolkit/nvvm" .
PATH=$PWD/bin:$PATH $CXX $OFFLOAD_FLAGS --cuda-path="$PWD" -save-temps "$src/main.cpp" -o main
grep -q '^\.address_size 64' main
mv main ..
cd ..
rm -r temps
