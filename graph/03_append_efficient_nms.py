"""Append EfficientNMS to the decoded candidates, in standard operators or as NVIDIA's plugin.

python graph/03_append_efficient_nms.py yolov8n.onnx detector.onnx standard
python graph/03_append_efficient_nms.py yolov8n.onnx detector.onnx plugin
"""

import sys

from trtyolo.families.export import read_export
from trtyolo.model.onnx_file import load_model, save_model
from trtyolo.model.options import Options

source, target, lowering = sys.argv[1:] if len(sys.argv) == 4 else sys.exit(__doc__)
options = Options(nms=lowering)
export = read_export(load_model(source), source, options)
model = export.convert(export.plan(options))
save_model(model, target)

print("outputs:", ", ".join(output.name for output in model.graph.output))
