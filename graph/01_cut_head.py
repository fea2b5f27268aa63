"""Find a stock export's head by its structure, and cut the graph at the last convolutions.

python graph/01_cut_head.py yolov8n.onnx body.onnx
"""

import sys

from trtyolo.families.export import read_export
from trtyolo.model.onnx_file import load_model, save_model
from trtyolo.model.options import Options
from trtyolo.surgery.cut import set_opset
from trtyolo.surgery.graph import to_model
from trtyolo.surgery.rewrites import run_rewrites

source, target = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
export = read_export(load_model(source), source, Options())
job = run_rewrites(export.surgery(export.plan(Options())), last=set_opset)
save_model(to_model(job.graph), target)

for stride, branches in zip(export.head.strides, export.layout.levels, strict=True):
    print(f"stride {stride}: {', '.join(branch.name for branch in branches)}")
