#!/bin/sh
# Installs the compiler and the C++ libraries where apt can. Elsewhere, CMake downloads the libraries.
# Arguments are more packages.
set -eu
command -v apt-get >/dev/null || exit 0

missing=""
for package in g++ git libcli11-dev libfmt-dev libgtest-dev nlohmann-json3-dev pkg-config \
  python3-dev python3-venv "$@"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=""
if [ "$(id -u)" != 0 ]; then
  sudo="sudo -n"
  if ! $sudo true 2>/dev/null; then
    echo "Going on without these. If the build fails, run: sudo apt-get install$missing" >&2
    exit 0
  fi
fi
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
