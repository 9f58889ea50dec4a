#!/bin/sh
# Builds manylinux_2_28 wheels for this machine's processor: build-wheels.sh WORK OUTPUT PYTHON...
# Each PYTHON is a version. The wheel of 3.12 is on the stable ABI, and serves every later one.
set -eu
[ $# -ge 3 ] || { echo "usage: $0 WORK_FOLDER OUTPUT_FOLDER PYTHON_VERSION..." >&2; exit 2; }
if ! command -v micromamba >/dev/null; then
  echo "$0: this needs micromamba, which fetches the compilers from conda-forge." >&2
  echo 'Without it, `pip install .` builds tensorshm for this machine alone.' >&2
  exit 1
fi
work=$(realpath -m "$1")
output=$(realpath -m "$2")
shift 2
source=$(realpath "$(dirname "$0")/..")
arch=$(uname -m)
platform=linux-${arch#x86_}
tools=$work/tools

# environment NAME PACKAGE...
environment() {
  prefix=$work/$1
  shift
  [ "$(cat "$prefix/packages" 2>/dev/null)" != "$*" ] || return 0
  micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@"
  echo "$*" >"$prefix/packages"
}
environment tools "gxx_$platform=13" "sysroot_$platform=2.28" fmt=11 nlohmann_json=3 cli11=2 \
  cmake ninja patchelf python=3.12 pip
environment old-runtime --no-deps libstdcxx-ng=7.5
environment python3.10 python=3.10 pip
export PIP_ROOT_USER_ACTION=ignore
unset PYTHONPATH CFLAGS CXXFLAGS LDFLAGS LIBRARY_PATH CPATH
export PATH="$tools/bin:$PATH" CXX="$tools/bin/$arch-conda-linux-gnu-g++"
python -m pip install -q auditwheel

# All Pythons share these, so the library is compiled once. The oldest needs the most of them.
python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
  <"$source/pyproject.toml" >"$work/requirements.txt"
if ! cmp -s "$work/requirements.txt" "$work/packages/requirements.txt"; then
  rm -rf "$work/packages"
  "$work/python3.10/bin/python" -m pip install -q -r "$work/requirements.txt" -t "$work/packages"
  cp "$work/requirements.txt" "$work/packages"
fi

# The rest of /usr/include belongs to this machine's own C library, and must stay out of sight.
mkdir -p "$work/rocm/include"
for headers in /usr/include/hip "${ROCM_PATH:-/opt/rocm}/include/hip"; do
  [ ! -d "$headers" ] || ln -sfn "$headers" "$work/rocm/include/hip"
done
export ROCM_PATH="$work/rocm"

# Exceptions pass between the library and its users, so they must share one C++ runtime: the
# system's. Only what the oldest such runtime lacks is linked in, from the compiler's own.
mkdir -p "$work/runtime"
echo "GROUP(\"$work/old-runtime/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\")" \
  >"$work/runtime/libstdc++.so"
shared_flags="-L$work/runtime -Wl,--exclude-libs,libstdc++.a"
# conda's compiler would have everything that it links look for libraries in its own folder.
sed -i 's/%{!static:-rpath [^}]*}//' "$("$CXX" -print-file-name=specs)"

# The licences of what is compiled in.
mkdir -p "$work/licenses"
for name in fmt nlohmann_json cli11; do
  folder=$(python -c 'import json, sys; print(json.load(sys.stdin)["extracted_package_dir"])' \
    <"$(echo "$tools/conda-meta/$name"-*.json)")
  cat "$folder"/info/licenses/* >"$work/licenses/$name.txt"
done
cp "$work"/packages/nanobind-*.dist-info/licenses/LICENSE "$work/licenses/nanobind.txt"

for version in "$@"; do
  environment "python$version" "python=$version" pip
  rm -rf "$work/unchecked"
  PYTHONPATH=$work/packages "$work/python$version/bin/python" -m pip wheel -q --no-build-isolation \
    --no-deps -w "$work/unchecked" "$source" -C build-dir="$work/build" \
    -C cmake.define.TENSORSHM_ALL_BACK_ENDS=ON \
    -C cmake.define.TENSORSHM_LICENSES="$work/licenses" \
    -C cmake.define.CMAKE_PREFIX_PATH="$tools" \
    -C cmake.define.CMAKE_CXX_FLAGS="-ffile-prefix-map=$work=. -ffile-prefix-map=$source=." \
    -C cmake.define.CMAKE_SHARED_LINKER_FLAGS="$shared_flags" \
    -C cmake.define.CMAKE_MODULE_LINKER_FLAGS="$shared_flags" \
    -C cmake.define.CMAKE_EXE_LINKER_FLAGS=-static-libstdc++
  auditwheel repair --plat "manylinux_2_28_$arch" --only-plat -w "$output" "$work"/unchecked/*.whl
done
