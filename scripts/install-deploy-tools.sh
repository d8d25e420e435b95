#!/usr/bin/env bash
# Installs the programs that tests/deploy runs into .cache/deploy/bin. Needs micromamba and apt-get.
set -euo pipefail
cd "$(dirname "$0")/.."

programs=(nginx=1.31 docker-compose=5 kustomize=5)
pythons=(3.11 3.13)
validator=kubernetes-validate==1.37.0

target=$PWD/.cache/deploy
wanted="${programs[*]} ${pythons[*]} $validator $target"
[[ -f $target/installed && $(<"$target/installed") == "$wanted" ]] && exit 0
for needed in micromamba apt-get; do
    command -v $needed >/dev/null || { echo "The deployment tests need $needed, and it is not on PATH." >&2; exit 1; }
done

create() { micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$target/$1" "${@:2}"; }
link() { ln -s "$(find "$target/$1" -path "*bin/$2" -print -quit | grep .)" "$target/bin/$2"; }

echo "Installing ${programs[*]}, Prometheus, Python ${pythons[*]} and $validator into .cache/deploy"
rm -rf "$target"
mkdir -p "$target/bin"
create programs "${programs[@]}"
for name in nginx docker-compose kustomize; do link programs $name; done
for version in "${pythons[@]}"; do
    create "python$version" "python=$version" pip
    link "python$version" "python$version"
done
"$target/bin/python${pythons[0]}" -m venv "$target/validator"
"$target/validator/bin/pip" install --quiet --disable-pip-version-check $validator
link validator kubernetes-validate

# conda-forge's Prometheus lacks promtool. Debian's is unpacked here, which takes no root and leaves the system alone.
mkdir -p "$target/apt/lists/partial"
apt=(-qq -o "Dir::State::Lists=$target/apt/lists" -o "Dir::Cache=$target/apt" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update
packages=(prometheus $(apt-cache "${apt[@]}" pkgnames promtool))  # newer releases split it off
(cd "$target/apt" && apt-get "${apt[@]}" download "${packages[@]}")
for package in "$target"/apt/*.deb; do dpkg-deb --extract "$package" "$target/debian"; done
rm -r "$target/apt"
for name in prometheus promtool; do link debian $name; done

echo "$wanted" >"$target/installed"
