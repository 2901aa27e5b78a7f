#!/bin/sh
# Builds and updates the index of the directory TILESEEK_SOURCE, or of the demo's imagery if that is unset.
set -euf

if [ -z "${TILESEEK_SOURCE:-}" ]; then
    tileseek demo --index "$TILESEEK_INDEX" --no-serve
    exec tileseek index --watch --interval 60
fi
# shellcheck disable=SC2086 # TILESEEK_INDEX_OPTIONS must be split into arguments.
exec tileseek index "$TILESEEK_SOURCE" --watch --interval 10 ${TILESEEK_INDEX_OPTIONS:-}
