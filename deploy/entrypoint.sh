#!/bin/sh
# Install the image's Numba cache, then run the container's command.
set -e

# Numba's cache is keyed by processor model. Set a baseline, so that every node matches the build host.
case $(uname -m) in
    x86_64) baseline=x86-64-v3 ;;
    *) baseline=generic ;;
esac
export NUMBA_CPU_NAME="${NUMBA_CPU_NAME:-$baseline}" NUMBA_CPU_FEATURES="${NUMBA_CPU_FEATURES:-}"

# Numba reads a cache only from a writable directory.
mkdir -p "$NUMBA_CACHE_DIR"
cp -R /opt/numba-cache/. "$NUMBA_CACHE_DIR"

exec "$@"
