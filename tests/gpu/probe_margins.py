"""How far the probe's limits are from honest rounding on one side, and from a wrong layer on the other.

    python -m tests.gpu.probe_margins CALIBRATION_IMAGES STOCK.onnx...

Honest rounding is that of the stand-in engine: torch, on a GPU if there is one. It is not TensorRT's.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from tests.gpu.stand_in import TorchGraph
from tests.simulated import faults
from trtyolo.conversion import prepare_each
from trtyolo.core.reporting import as_text
from trtyolo.model.onnx_file import load_model
from trtyolo.model.options import Options
from trtyolo.precision.network import Simulation
from trtyolo.runtime.probe import Reference
from trtyolo.surgery.graph import to_model, widened
from trtyolo.surgery.network import cut_network


def share_of_limit(reference, run):
    """Of the error that comes nearest to its limit, or goes furthest past it."""
    shares = []
    for index, image in enumerate(reference.images):
        outputs = run({"images": reference.description.images_input([image])})
        shares.append(reference.worst(index, {name: rows[0] for name, rows in outputs.items()}).share_of_limit)
    return max(shares)


def measure(model, description, device):
    reference, network = Reference(model, description, "the model"), to_model(cut_network(model, description.size_hw))
    graph = TorchGraph(network, device)

    def honest(feed):
        values = graph({"images": torch.from_numpy(feed["images"]).to(device)})
        return {output.name: values[output.name].cpu().numpy() for output in network.graph.output}

    wrong = []
    for index in range(len(faults.residual_adds(network))):
        faults.misread_skip(faulty := widened(network), index)
        wrong.append(share_of_limit(reference, Simulation(faulty, "the model", round_fp16=False).run))
    caught = f"{sum(share > 1 for share in wrong)} of {len(wrong)}"
    return [f"{share_of_limit(reference, honest):.3f}", f"{min(wrong):.1f}", f"{np.median(wrong):.1f}", caught]


def main(images, *models):
    device, precisions = "cuda" if torch.cuda.is_available() else "cpu", ["fp32", "fp16", "int8"]
    torch.backends.cudnn.allow_tf32 = False
    rows = [[f"error / limit, torch on {device}", "honest", "least fault", "median fault", "caught"]]
    for path in map(Path, models):
        for converted in prepare_each(load_model(path), str(path), precisions, Options(calibrate=images)):
            rows.append([f"{path.stem} {converted.description.precision}", *measure(*converted, device)])
    print(as_text(rows))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
