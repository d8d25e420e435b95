#!/usr/bin/env bash
# Installs the programs that tests/deploy runs into .cache/deploy/bin. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

programs=(nginx=1.31 prometheus=2 docker-compose=5 kustomize=5)
pythons=(3.11 3.13)
validator=kubernetes-validate==1.37.0

target=$PWD/.cache/deploy
wanted="${programs[*]} ${pythons[*]} $validator $target"
[[ -f $target/installed && $(<"$target/installed") == "$wanted" ]] && exit 0
command -v micromamba >/dev/null || { echo "The deployment tests need micromamba, and it is not on PATH." >&2; exit 1; }

create() { micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$target/$1" "${@:2}"; }
link() { ln -s "$(find "$target/$1" -path "*bin/$2" -print -quit | grep .)" "$target/bin/$2"; }

echo "Installing ${programs[*]}, Python ${pythons[*]} and $validator into .cache/deploy"
rm -rf "$target"
mkdir -p "$target/bin"
create programs "${programs[@]}"
for name in nginx prometheus promtool docker-compose kustomize; do link programs $name; done
for version in "${pythons[@]}"; do
    create "python$version" "python=$version" pip
    link "python$version" "python$version"
done
"$target/bin/python${pythons[0]}" -m venv "$target/validator"
"$target/validator/bin/pip" install --quiet --disable-pip-version-check $validator
link validator kubernetes-validate
"$target/bin/nginx" -v
echo "$wanted" >"$target/installed"
