"""Select the best anchors, then fold the DFL expectation and box decoding into the graph. No NMS yet.

python graph/02_fold_dfl.py yolov8n.onnx decoded.onnx
"""

import sys

from trtyolo.families.export import read_export
from trtyolo.model.onnx_file import load_model, save_model
from trtyolo.model.options import Options
from trtyolo.surgery.fold_dfl import fold_dfl
from trtyolo.surgery.graph import to_model
from trtyolo.surgery.rewrites import run_rewrites

source, target = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
options = Options(classic=True, top_k=1024)  # The export's own input, and conf 0.25.
export = read_export(load_model(source), source, options)
job = run_rewrites(export.surgery(export.plan(options)), last=fold_dfl)

for name in "xyxy", "score", "class_id", "valid":
    job.ops.output(name, getattr(job.candidates, name))
save_model(to_model(job.graph), target)
