"""The builder's half of the TensorRT double. Its plan is the ONNX model, with the profiles noted in it.

What the real builder accepts is tested on TensorRT-RTX itself. This one lets a whole build run up to the probe.
"""

import json
from types import SimpleNamespace
from unittest import mock

import onnx

NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
BuilderFlag = SimpleNamespace(TF32=0, REQUIRE_USER_ALLOCATION=1)
MemoryPoolType = SimpleNamespace(WORKSPACE=0)
ComputeCapability = SimpleNamespace(CURRENT=0, SM86=86, SM89=89, SM120=120)


def miscompile(model):
    """Tests put a function here that plants a fault in the plan."""


def as_plan(model, name, rtx, profiles):
    model.graph.name, model.doc_string = name, json.dumps({"rtx": rtx, "profiles": profiles})
    return model.SerializeToString()


class IProgressMonitor:
    pass


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, serialized):
        network = self._network
        network.model = onnx.load_from_string(serialized)
        inputs = [
            SimpleNamespace(name=value.name, shape=[dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim])
            for value in network.model.graph.input
        ]
        network.num_inputs, network.get_input = len(inputs), inputs.__getitem__
        return True


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        return SimpleNamespace()

    def create_builder_config(self):
        return mock.Mock(**{"create_timing_cache.return_value.serialize.return_value": b""})

    def create_optimization_profile(self):
        return mock.Mock()

    def build_serialized_network(self, network, config):
        profiles = []
        for (profile,), _ in config.add_optimization_profile.call_args_list:
            assert profile.set_shape.call_count == network.num_inputs, "a profile must cover every input"
            shapes = {call.args[0]: call.args[1:] for call in profile.set_shape.call_args_list}
            assert len({tuple(shape[0] for shape in three) for three in shapes.values()}) == 1, "batches differ"
            profiles.append(shapes["images"])
        miscompile(network.model)
        return as_plan(network.model, network.name, config.set_compute_capability.called, profiles)
