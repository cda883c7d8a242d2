#!/usr/bin/env bash
# Usage: get_tools.sh browser|compiler
# Gets Chromium or g++ into .venv/tools, where the machine lacks it. It needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.venv/tools
export PATH=$PATH:$tools/bin:/sbin
mkdir -p "$tools/bin"

# unpack PACKAGE [APT OPTION...]: the distribution's package and what it needs, under $root.
unpack() {
  local package=$1 work=$tools/apt-$1 deb library && shift
  root=$tools/$package
  command -v apt-get >/dev/null || return
  echo "Fetching $package into .venv/tools"
  mkdir -p "$work"/{lists,archives}/partial "$root/missing"
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)" "$@")
  "${apt[@]}" update && "${apt[@]}" install -y --download-only --no-install-recommends "$package" ||
    return
  for deb in "$work"/archives/*.deb; do dpkg-deb --extract "$deb" "$root" || return; done
  rm -rf "$work"
  # The machine's own libraries come first: its loader fits only its own libc.
  local known=$(ldconfig -p)
  for library in "$root"{,/usr}/lib/*-linux-gnu/{,pulseaudio/}*.so*; do
    [[ ! -e $library || $known == *"/${library##*/}"$'\n'* ]] || ln -sf "$library" "$root/missing"
  done
}

# shim NAME COMMAND...
shim() {
  local file=$tools/bin/$1 && shift
  printf '#!/usr/bin/env bash\nexec %s "$@"\n' "$(printf '%q ' env "LD_LIBRARY_PATH=$root/missing" "$@")" >"$file"
  chmod +x "$file"
}

get_compiler() {
  command -v g++ >/dev/null && return
  # As if nothing were installed, so that the headers and the linker come too.
  unpack g++ -o Dir::State::status=/dev/null || { echo "Install g++ to test the GPU code." && return; }
  shim g++ "$root/usr/bin/g++" "--sysroot=$root" "-B$root/usr/bin"
}

get_browser() {
  [[ -n ${CHROMIUM:-} ]] || command -v chromium google-chrome >/dev/null && return
  if unpack chromium && [[ -x $root/usr/lib/chromium/chromium ]]; then
    echo "<fontconfig><dir>/usr/share/fonts</dir><dir prefix='relative'>usr/share/fonts</dir>
      <cachedir prefix='xdg'>fontconfig</cachedir></fontconfig>" >"$root/fonts.conf"
    shim chromium "FONTCONFIG_FILE=$root/fonts.conf" "$root/usr/lib/chromium/chromium"
  else # Ubuntu and macOS have no such package
    .venv/bin/playwright install chromium || echo "Install Chromium to test the sidebar."
  fi
}

"get_$1"
