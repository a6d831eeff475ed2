#!/bin/bash
# shellcheck disable=SC2034 # the variables are for the scripts that source this
# What deb/build and rpm/build share. Both take: BUILT SLURM_RELEASE OUT [REVISION]
set -euo pipefail
umask 022
built=$1 release=$2 out=$3 revision=${4:-1}
packaging=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

if ! [[ $release =~ ^([0-9]{2})\.([0-9]{2})(\.|$) ]]; then
    echo "not a Slurm release such as 24.11: $release" >&2
    exit 2
fi
release=${BASH_REMATCH[1]}.${BASH_REMATCH[2]}
# Every version of this release is below this one, and every later release is not.
above=$(printf '%s.%02d' "${BASH_REMATCH[1]}" $((10#${BASH_REMATCH[2]} + 1)))
version=$("$built/gpu-affinity" --version | cut -d' ' -f2)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PREFIX=/usr SYSCONFDIR=/etc DESTDIR=$work/root "$packaging/install" "$built"
mkdir -p "$out"

fill() {
    sed -e "s|@VERSION@|$version|g; s|@REVISION@|$revision|g; s|@RELEASE@|$release|g; s|@ABOVE@|$above|g" \
        -e "s|@PREFIX@|/usr|g" "$@"
}
