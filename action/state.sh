#!/usr/bin/env bash
# Copies .kernelhone/ to and from a folder outside the checkout, which actions/checkout cleans before each run.
set -euo pipefail

checkout=$(git rev-parse --show-toplevel)
state=${INPUT_STATE:-${XDG_CACHE_HOME:-$HOME/.cache}/kernelhone/action/$GITHUB_REPOSITORY}
state=$(realpath --canonicalize-missing -- "${state/#\~\//$HOME/}")
if [[ $state/ == "$checkout"/* ]]; then
    echo "::error::The input 'state' must be outside the checkout, which is cleaned before each run."
    exit 2
fi

# A copy that is cut short must not take the place of a whole one.
replace() {
    [[ -d $1 ]] || return 0
    rm -rf "$2.draft"
    cp -a --reflink=auto "$1" "$2.draft"
    rm -rf "$2"
    mv "$2.draft" "$2"
}

mkdir -p "$state"
case $1 in
    restore) replace "$state/.kernelhone" "$checkout/.kernelhone" ;;
    keep) replace "$checkout/.kernelhone" "$state/.kernelhone" ;;
esac
