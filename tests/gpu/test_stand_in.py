"""Tells a fault of the stand-in's from a fault of the runtime's. Runs without a GPU too."""

import numpy as np
import onnx
import pytest

from scripts.benchmark_recipes import unconverted
from tests.runtime.cuda.models import frames
from trtyolo.demo import MODEL
from trtyolo.model.onnx_file import cpu_session
from trtyolo.runtime.cpu import graph_inputs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model", "stock"), [("dynamic", False), ("classic", False), ("classic", True)], indirect=["model"]
)
def test_the_stand_in_computes_what_onnx_runtime_does(model, stock):
    torch = pytest.importorskip("torch", reason="the stand-in engine for GPU tests needs torch")
    from tests.gpu.stand_in import TorchGraph

    graph = unconverted(MODEL, model.description) if stock else onnx.load(model.path)
    count = model.description.batch.largest
    feed = graph_inputs(model.description, frames(count), [model.settings()] * count)
    ours = TorchGraph(graph, "cpu")({name: torch.from_numpy(value) for name, value in feed.items()})
    for output, expected in zip(graph.graph.output, cpu_session(graph).run(None, feed), strict=True):
        np.testing.assert_allclose(ours[output.name].numpy(), expected, atol=2e-3, err_msg=output.name)
