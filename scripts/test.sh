#!/usr/bin/env bash
# Sets everything up in .venv, then runs the tests. Arguments go to pytest.
# A test that needs what this machine lacks (the corpus, a compiler, a GPU) skips and says so.
set -euo pipefail
source "$(dirname "$0")/_setup.sh"

once dev install_checkout dev
if [[ $(uname) == Linux ]]; then
  # The runtime is tested on the real pycuda, over a simulated driver where there is no GPU.
  for extra in rtx "$("$python" -c 'from trtyolo.core.extras import runtime_extra; print(runtime_extra())')"; do
    once "$extra" "$python" -m trtyolo.install "$extra" || echo "Tests that need the $extra extra will skip." >&2
  done
fi
cd "$root"
exec "$python" -m pytest "$@"
