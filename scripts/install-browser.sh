#!/usr/bin/env bash
# Makes sure that tests/browser finds a Chromium: the one in CHROMIUM, one on PATH, or else Debian's.
set -euo pipefail

for name in "${CHROMIUM:-}" chromium chromium-browser google-chrome; do
    command -v "$name" >/dev/null && exit 0
done
if ! command -v apt-get >/dev/null || [[ $(id -u) != 0 ]]; then
    echo "The page's tests need Chromium. Install it (on Debian: apt-get install chromium), or set CHROMIUM to its path." >&2
    exit 1
fi
echo "Installing Chromium"
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
