#!/bin/bash
# shellcheck disable=SC2034 # the variables are for the scripts that source this
# What deb/build and rpm/build share. Both take: BUILT OUT [REVISION]
set -euo pipefail
umask 022
built=$1 out=$2 revision=${3:-1}
packaging=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

names=$("$packaging/releases" "$built/libgpu_affinity.so")
oldest=${names%% *} newest=${names##* }
# Every version of the newest release is below this one, and every later release is not.
above=$(printf '%s.%02d' "${newest%.*}" $((10#${newest#*.} + 1)))
# The tag ends the package's version. It sorts by the newest release served, so that a package for
# all releases upgrades one pinned to any of them, and one pinned to a later release upgrades it.
if [ "$oldest" = "$newest" ]; then
    tag=slurm$newest serves=$newest
else
    tag=slurm$newest.and.older serves="$oldest to $newest"
fi
version=$("$built/gpu-affinity" --version | cut -d' ' -f2)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PREFIX=/usr SYSCONFDIR=/etc DESTDIR=$work/root "$packaging/install" "$built"
mkdir -p "$out"

fill() {
    sed -e "s|@VERSION@|$version|g; s|@REVISION@|$revision|g; s|@TAG@|$tag|g; s|@SERVES@|$serves|g" \
        -e "s|@OLDEST@|$oldest|g; s|@ABOVE@|$above|g; s|@PREFIX@|/usr|g" "$@"
}
