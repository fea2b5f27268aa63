"""Takes each wait out of the runtime in turn, and requires that a test notices."""

import ast
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import trtyolo.runtime
from tests.runtime.cuda import test_detector, test_driver_use, test_executor, test_letterbox, test_video
from tests.runtime.cuda.models import frames
from tests.simulated.driver import NO_DEVICE
from trtyolo.runtime.cuda.kernel import compile_kernel

PACKAGE = Path(trtyolo.runtime.__file__).parent
WAITING_CALLS = {"synchronize", "_wait", "precede", "wait_for_event"}
TIMING = {"time_stages", "device_seconds"}
"""Only a benchmark's figures depend on the waits in these."""


def is_wait(node):
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and getattr(call.func, "attr", None) in WAITING_CALLS


def waits_in(node):
    for child in ast.iter_child_nodes(node):
        if getattr(child, "name", None) not in TIMING:
            yield from [child.lineno] if is_wait(child) else waits_in(child)


WAITS = [
    (".".join(path.relative_to(PACKAGE).with_suffix("").parts), line)
    for path in [*sorted(PACKAGE.glob("cuda/*.py")), PACKAGE / "scheduler.py"]
    for line in waits_in(ast.parse(path.read_text()))
]


class WithoutWait(ast.NodeTransformer):
    def __init__(self, line):
        self._line = line

    def visit(self, node):
        if is_wait(node) and node.lineno == self._line:
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)


def remove_wait(module, line):
    """Puts the changed functions in the place of the ones that are already imported."""
    original = sys.modules[f"{trtyolo.runtime.__name__}.{module}"]
    mutant = importlib.util.module_from_spec(original.__spec__)
    tree = WithoutWait(line).visit(ast.parse(Path(original.__file__).read_text()))
    exec(compile(tree, original.__file__, "exec"), vars(mutant))
    for name, theirs in vars(mutant).items():
        if getattr(theirs, "__module__", None) == original.__name__:
            ours = vars(original)[name]
            for changed, function in zip(functions_of(theirs), functions_of(ours), strict=True):
                function.__code__ = changed.__code__


def functions_of(owner):
    members = vars(owner).values() if isinstance(owner, type) else [owner]
    return [member for member in members if hasattr(member, "__code__")]


def run_guards(rig, model):
    test_detector.test_closing_waits_for_a_producer_that_is_handing_over_a_frame(rig, model)
    test_detector.test_a_gpu_frame_is_read_only_after_its_producer_has_written_it(rig, model)
    test_executor.test_closing_keeps_the_results_in_flight_and_refuses_new_frames(rig, model)
    test_executor.test_flagged_frames_are_finished_on_the_host(rig, model)
    test_driver_use.test_a_plain_call_waits_for_its_own_frame_and_keeps_the_job_whose_slot_it_takes(rig, model)
    test_detector.test_a_source_may_reuse_one_buffer_on_the_host_or_the_gpu(rig, model)
    test_letterbox.test_a_float_input_is_planar_rgb_over_255(rig, np.float32)
    test_driver_use.test_a_slot_waits_for_what_a_failed_start_left_behind(rig, model)
    test_driver_use.test_outputs_can_be_read_in_place_of_finishing(rig, model)
    with tempfile.TemporaryDirectory() as folder:
        clip = test_video.write_h264(Path(folder, "v.mp4"), 3)
        test_video.test_nvdec_gives_the_cpu_decoders_boxes_and_pictures(rig, model, clip)
    for rival in "submit", "run", "result", "close":
        test_driver_use.test_a_slot_that_one_thread_is_retiring_is_kept_from_the_others(rig, model, rival)


def guards_pass(rig, model, module, line):
    """In a fork, which spares each trial the imports; the worker itself never starts CUDA."""
    with rig.failing("cuInit", NO_DEVICE):  # NVRTC would start it.
        compile_kernel((8, 9))
    frames(3)
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        remove_wait(module, line)
        run_guards(rig, model)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.fixture(scope="module")
def passes_without(worker, variants):
    with worker.another() as fresh:
        yield lambda module, line: fresh.call(guards_pass, model=variants("small top-k"), module=module, line=line)


def test_the_guards_pass_when_nothing_is_removed(passes_without):
    assert len(WAITS) >= 12
    assert passes_without("cuda.slot", line=0)


@pytest.mark.parametrize(("module", "line"), WAITS)
def test_removing_a_wait_fails_a_test(passes_without, module, line):
    assert not passes_without(module, line)
