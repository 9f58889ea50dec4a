#!/bin/sh
# Runs fuzz targets one after another: fuzz.sh BUILD_FOLDER SECONDS [TARGET...].
# Each goes on from the inputs that earlier runs kept in BUILD_FOLDER/corpus.
set -eu
build=$1
seconds=$2
shift 2
[ $# != 0 ] || set -- protocol manifest safetensors index npy

# Older sanitizer runtimes crash under the address randomisation of newer kernels.
fixed=$(setarch -R true 2>/dev/null && echo setarch -R || true)
status=0
for target; do
  log=$build/$target.log
  if $fixed "$build/tests/fuzz/fuzzer" --target="$target" --seeds="$build/corpus/$target" \
    -max_total_time="$seconds" -timeout=20 -malloc_limit_mb=64 -use_value_profile=1 \
    -artifact_prefix="$build/$target-" "$build/corpus/$target" >"$log" 2>&1; then
    echo "$target: $(tail -n 1 "$log")"
  else
    tail -n 60 "$log"
    echo "$target: FAILED. To see it again: $build/tests/fuzz/fuzzer --target=$target INPUT"
    status=1
  fi
done
exit $status
