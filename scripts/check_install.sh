#!/usr/bin/env bash
# Installs trtyolo with no extra, as a user would, and tries it outside the checkout.
#
#   scripts/check_install.sh PYTHON wheel|git     (git installs the last commit)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m venv "$work/env"
export PATH=$work/env/bin:$PATH TRTYOLO_CACHE=$work/cache PIP_DISABLE_PIP_VERSION_CHECK=1 CUDA_VISIBLE_DEVICES=
cd "$work"

if [[ $2 == wheel ]]; then
  pip wheel --quiet --no-deps "$root"
  pip install --quiet ./trtyolo-*.whl
else
  pip install --quiet "git+file://$root"
fi

python --version
trtyolo --version
trtyolo demo
model=$(python -c 'from trtyolo.demo import MODEL; print(MODEL)')
python - <<'PYTHON'
import importlib.resources
import importlib.util

import cv2

from trtyolo.engine.recipes import shipped_recipes
from trtyolo.demo.scenes import scene

assert importlib.util.find_spec("torch") is None
assert importlib.resources.files("trtyolo").joinpath("py.typed").is_file()
assert importlib.resources.files("trtyolo").joinpath("runtime/cuda/letterbox.cu").is_file()
assert "jetson-orin" in shipped_recipes()
for seed in range(20):
    cv2.imwrite(f"scene{seed}.png", scene(seed).image)
PYTHON
trtyolo convert "$model" -o converted.onnx --precision fp16
trtyolo predict converted.onnx scene0.png --json found.jsonl --save seen
trtyolo verify "$model" converted.onnx --images . --report report.html
trtyolo doctor
status=0
trtyolo build "$model" 2>refusal.txt || status=$?
[[ $status == 2 ]]
grep --fixed-strings 'trtyolo[rtx]' refusal.txt
