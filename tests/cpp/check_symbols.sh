#!/bin/bash
# Usage: check_symbols.sh NM OBJECT...
# Fails if a build of the kernels exports anything but data. The linker keeps one copy of a shared
# inline function, and might hand one with AVX instructions to a processor without them.
set -euo pipefail
nm=$1
shift
[ $# -gt 0 ]
for object in "$@"; do
  symbols=$("$nm" --demangle --extern-only --defined-only "$object")
  grep --quiet '::kKernels$' <<<"$symbols"
  if grep --invert-match ' [DRS] ' <<<"$symbols"; then
    echo "$object exports the code above"
    exit 1
  fi
done
