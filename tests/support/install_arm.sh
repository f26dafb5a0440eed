#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into the folder $1, with the packages that `fused` needs. It needs no root, and
# changes nothing outside that folder. $2 is this machine's Python, whose pip fetches the wheels.
set -euo pipefail
mkdir -p "$1"/apt/{lists/partial,archives/partial}
root=$(realpath "$1")
: >"$root/apt/status"
apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
"$2" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-warn-conflicts \
    --target "$root/packages" --constraint constraints.txt --only-binary :all: --python-version "${version#python}" \
    --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 --platform manylinux_2_31_aarch64 \
    --platform manylinux_2_34_aarch64 \
    hypothesis jinja2 json-with-comments llguidance llvmlite numpy packaging psutil pydantic pydantic-settings pytest \
    regex tokenizers transformers xxhash
