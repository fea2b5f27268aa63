"""What the runtime asks of the driver, and what it does when the driver fails."""

import gc
import itertools
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import TestCase, mock

import av
import numpy as np
import onnx
import pytest
from av.codec.hwaccel import HWAccel

from tests import exports
from tests.runtime.cuda.models import Batches, Model, assert_same, frames, with_models
from tests.runtime.cuda.producer import GpuArray, Producer
from tests.runtime.cuda.test_video import write_h264
from tests.simulated import tensorrt_double
from tests.simulated.driver import DRIVER_MISMATCH, LAUNCH_FAILED, NO_DEVICE, OUT_OF_MEMORY
from tests.simulated.host_work import Launch
from trtyolo import Detector, TrtyoloError
from trtyolo.core.gpu import describe_device, gpu_count
from trtyolo.deploy.common import detect_each
from trtyolo.model.onnx_file import describe
from trtyolo.model.options import Batch
from trtyolo.runtime.cuda import staging
from trtyolo.runtime.cuda.driver import bindings, pycuda
from trtyolo.runtime.cuda.executor import CudaExecutor
from trtyolo.runtime.cuda.slot import captured_sizes

ALLOCATIONS = ["cuMemAlloc_v2", "cuMemHostAlloc"]
UPLOAD, WAIT = "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize"


@pytest.mark.parametrize(
    ("model", "count"),
    [("single", 1), ("static", 3), *(("dynamic", count) for count in (1, 2, 3, 4)), ("wide", 5)],
    indirect=["model"],
)
def test_a_steady_frame_is_an_upload_a_graph_launch_and_a_wait(rig, model, count):
    images, executor = frames(count), model.on_gpu(rig)
    executor.submit(images, model.settings()).result()
    unwanted = [*ALLOCATIONS, "cuMemFree_v2", "cuLaunchKernel", "cuMemcpyDtoHAsync_v2", "cuStreamBeginCapture_v2"]
    with rig.counting(UPLOAD, "cuGraphLaunch", WAIT, *unwanted) as calls:
        executor.submit(images, model.settings()).result()
    assert calls == {UPLOAD: count, "cuGraphLaunch": 1, WAIT: 1} | dict.fromkeys(unwanted, 0)


def test_new_sizes_and_thresholds_need_no_new_graph_and_seldom_more_memory(rig, model):
    executor = model.on_gpu(rig, slots=1)
    with rig.counting("cuGraphLaunch", "cuStreamBeginCapture_v2", "cuMemAlloc_v2") as calls:
        for step in range(10):
            executor.submit([np.zeros((900 + step, 900, 3), np.uint8)], model.settings(conf=0.5 + step / 100))
    assert calls == {"cuGraphLaunch": 10, "cuStreamBeginCapture_v2": 0, "cuMemAlloc_v2": 1}


def test_submit_waits_only_when_no_slot_is_free(rig, model):
    images, executor = frames(1), model.on_gpu(rig, slots=2)
    with rig.counting(WAIT) as calls:
        first, second = (executor.submit(images, model.settings()) for _ in range(2))
        assert not first.done()
    assert calls == {WAIT: 0}
    second.result()
    with rig.counting(WAIT) as calls:
        third = executor.submit(images, model.settings())
    assert calls == {WAIT: 0}
    executor.submit(images, model.settings())
    assert first.done() and not third.done()


@pytest.mark.parametrize("rival", ["submit", "run", "result", "close"])
def test_a_slot_that_one_thread_is_retiring_is_kept_from_the_others(rig, model, rival):
    images, executor = frames(2), model.on_gpu(rig, slots=1)
    job = executor.submit(images[:1], model.settings())
    rivals = {
        "submit": lambda: executor.submit(images[1:], model.settings()),
        "run": lambda: executor.run(images[1], model.settings()),
        "result": job.result,
        "close": executor.close,
    }
    running, go_on, run = threading.Event(), threading.Event(), Launch.run

    def held_up(launch):
        running.set()
        go_on.wait()
        run(launch)

    with mock.patch.object(Launch, "run", held_up), ThreadPoolExecutor(2) as pool:
        reader = pool.submit(job.result)
        running.wait()
        other = pool.submit(rivals[rival])
        # Right code passes however long this is; the pause only gives wrong code its chance.
        overtook = wait([other], timeout=0.3).done
        go_on.set()
    assert not overtook and other.exception() is None
    assert_same(reader.result(), model.on_cpu(images[:1]))


def test_a_plain_call_waits_for_its_own_frame_and_keeps_the_job_whose_slot_it_takes(rig, model):
    images, executor = frames(2), model.on_gpu(rig, slots=1)
    job = executor.submit(images[:1], model.settings())
    blank = executor.run(np.zeros_like(images[0]), model.settings())
    found = executor.run(images[1], model.settings(conf=0.9))
    assert len(blank) == 0 and len(found)
    assert_same([*job.result(), found], model.on_cpu(images[:1]) + model.on_cpu(images[1:], conf=0.9))


@with_models("dynamic")
@pytest.mark.parametrize("function", [*ALLOCATIONS, "cuStreamCreate", "cuEventCreate", "cuModuleLoadDataEx"])
def test_running_out_of_memory_at_any_point_of_loading_says_so_and_leaks_nothing(rig, model, function):
    engine = rig.engine(model.path)
    with rig.counting(function) as calls:
        CudaExecutor(engine, slots=1).close()
    assert calls[function]
    for call in range(1, calls[function] + 1):
        with rig.failing(function, OUT_OF_MEMORY, call), pytest.raises(TrtyoloError) as kept:
            CudaExecutor(engine, slots=1)
        rig.assert_clean()
        kept.match("Out of .*memory")


@pytest.mark.parametrize(
    ("function", "status"),
    [*itertools.product(ALLOCATIONS, [OUT_OF_MEMORY]), *itertools.product([UPLOAD, "cuGraphLaunch"], [LAUNCH_FAILED])],
)
def test_a_failed_submission_spoils_neither_the_one_before_nor_the_one_after(rig, model, function, status):
    small, _, large = frames(3)
    larger, executor = large.repeat(3, axis=0).repeat(3, axis=1)[5:], model.on_gpu(rig, slots=1)
    before = executor.submit([small], model.settings())
    with rig.failing(function, status), pytest.raises(TrtyoloError, match=r"memory|CUDA failed"):
        executor.submit([large], model.settings()).result()
    after = executor.submit([larger], model.settings())
    assert_same(before.result() + after.result(), model.on_cpu([small, larger]))


@with_models("small top-k")
def test_a_failure_in_retiring_goes_to_the_job_and_not_to_the_next_caller(rig, model):
    images, executor = frames(4), model.on_gpu(rig, slots=1)
    failed = executor.submit(images, model.settings())
    with rig.failing("cuMemcpyDtoHAsync_v2", LAUNCH_FAILED):
        following = executor.submit(images, model.settings())
    for _ in range(2):
        with pytest.raises(TrtyoloError, match="CUDA failed"):
            failed.result()
    assert_same(following.result(), model.on_cpu(images))


def test_an_engine_that_cannot_be_captured_still_runs_and_says_so(rig, model):
    def allocating(context, stream_handle):
        status, address = bindings("driver").cuMemAlloc(1)
        return not status and not bindings("driver").cuMemFree(address)[0] and execute(context, stream_handle)

    execute, images = tensorrt_double.IExecutionContext.execute_async_v3, frames(2)
    with mock.patch.object(tensorrt_double.IExecutionContext, "execute_async_v3", allocating):
        with TestCase().assertLogs("trtyolo", logging.WARNING) as logged:
            executor = model.on_gpu(rig, slots=1)
        jobs = [executor.submit([image], model.settings()) for image in images]
    assert "without a CUDA graph" in logged.output[0]
    assert_same(jobs[0].result() + jobs[1].result(), model.on_cpu(images))


@with_models("dynamic")
def test_tensorrt_rtx_compiles_its_kernels_again_only_if_their_file_is_damaged(rig, model, tmp_path):
    engine, images = rig.engine(model.path, "rtx"), frames(3)

    def compilations():
        before = tensorrt_double.ICudaEngine._compilations
        with closing(Batches(CudaExecutor(engine))) as executor:
            assert_same(executor.submit(images, model.settings()).result(), model.on_cpu(images))
        return tensorrt_double.ICudaEngine._compilations - before

    with mock.patch.dict("os.environ", TRTYOLO_CACHE=str(tmp_path)):
        assert [compilations(), compilations()] == [4, 0]  # The plan, and batches of 1, 2 and 4.
        (entry,) = tmp_path.glob("rtx-kernels/*")
        entry.write_bytes(entry.read_bytes()[:-1])
        assert [compilations(), compilations()] == [4, 0]


@with_models("classic")
def test_plugins_are_registered_before_a_plan_that_needs_them_is_loaded(rig, model, tmp_path):
    relabelled, images = onnx.load(model.path), frames(1)
    describe(relabelled, replace(model.description, nms="plugin"))
    onnx.save(relabelled, tmp_path / "plugin.onnx")
    executor = Batches(CudaExecutor(rig.engine(tmp_path / "plugin.onnx")))
    assert_same(executor.submit(images, model.settings()).result(), model.on_cpu(images))


def test_a_gpu_frame_costs_one_upload_of_its_address_and_never_comes_to_the_host(rig, model):
    image, sizes = frames(1)[0], []
    with Producer() as producer, model.detector(rig, slots=1) as detect:
        first, second = producer.array(image), producer.array(image[::-1])
        detect(first)
        staging = detect.executor.slots[0]._staging
        upload, staging._upload = staging._upload, lambda *given: sizes.append(given[1].nbytes) or upload(*given)
        with rig.counting("cuMemcpyDtoHAsync_v2", "cuGraphLaunch", *ALLOCATIONS) as calls:
            found = detect(second)
    assert sizes == [8] and calls == {"cuGraphLaunch": 1, "cuMemcpyDtoHAsync_v2": 0} | dict.fromkeys(ALLOCATIONS, 0)
    assert_same([found], model.on_cpu([image[::-1]]))


def test_a_gpu_frame_is_held_until_its_slot_retires_even_if_nobody_wants_the_result(rig, model):
    executor = model.on_gpu(rig, slots=1)
    with Producer() as producer:
        array = producer.array(frames(1)[0])
        exported = weakref.ref(array.view)
        executor.submit([executor.scheduler.pixels(array)], model.settings())
        del array
        gc.collect()
        assert exported() is not None
        executor.submit(frames(1), model.settings())
        assert exported() is None


def test_a_frame_on_another_gpu_is_refused_and_taken_by_a_detector_there(rig, model):
    images = frames(1)
    with Producer(device=1) as producer, model.detector(rig) as here, model.detector(rig, "cuda:1") as there:
        with pytest.raises(TrtyoloError, match="is on cuda:1, but this Detector runs on cuda:0"):
            here(producer.array(images[0]))
        assert_same([there(producer.array(images[0]))], model.on_cpu(images))


def test_a_torch_tensor_is_taken_while_torch_has_another_current_device(rig, model):
    current, images = [0], frames(1)

    class Tensor(GpuArray):
        device = 1

        def __dlpack__(self, *, stream):
            if current[-1] != self.device:
                raise BufferError("not the current device")
            return super().__dlpack__(stream=stream)

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    torch = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=device))
    with Producer(device=1) as producer, model.detector(rig, "cuda:1") as detect:
        tensor = Tensor(producer, producer.array(images[0]).view)
        with mock.patch.dict(sys.modules, torch=torch):
            found = detect(tensor)
    assert current == [0]
    assert_same([found], model.on_cpu(images))


@with_models("dynamic")
def test_triton_and_ray_fill_their_batches(rig, model):
    def unreadable():
        raise TrtyoloError("unreadable")

    images = frames(8)
    with model.detector(rig) as detect, rig.counting("cuGraphLaunch", "cuLaunchKernel") as calls:
        failure, *found = detect_each(detect, [unreadable, *(image.copy for image in images)])
    assert calls == {"cuGraphLaunch": 2, "cuLaunchKernel": 0} and str(failure) == "unreadable"
    assert_same(found, model.on_cpu(images))


@with_models("small top-k")
def test_a_failure_in_finishing_one_frame_spares_its_batch(rig, model):
    job = model.on_gpu(rig).submit([np.zeros((90, 160, 3), np.uint8), frames(1)[0]], model.settings())
    with rig.failing("cuMemcpyDtoHAsync_v2", LAUNCH_FAILED):
        assert len(job.batches.scheduler.result(job.requests[0])) == 0
    with pytest.raises(TrtyoloError, match="CUDA failed"):
        job.result()


def describe_without_packages(rig):
    sys.modules.update(dict.fromkeys(["pycuda", "pycuda.driver", "cuda.bindings.driver"]))
    return describe_device(0)


def test_describing_a_device_needs_no_package(worker):
    with worker.another() as fresh:
        assert fresh.call(describe_without_packages) == ("Simulated GPU 0", (8, 9))


def test_devices_are_counted_and_described(rig):
    assert gpu_count() == 2
    assert describe_device(1) == ("Simulated GPU 1", (8, 9))


def test_no_device_counts_as_none_but_a_broken_driver_is_an_error(rig):
    with rig.failing("cuInit", NO_DEVICE):
        assert gpu_count() == 0
    with rig.failing("cuInit", DRIVER_MISMATCH), pytest.raises(TrtyoloError, match="driver did not start"):
        gpu_count()


def load_with_parts_missing(rig, model):
    engine = rig.engine(model.path)
    for module, named in ("pycuda.driver", "pycuda"), ("cuda.bindings.nvrtc", "cuda-bindings"):
        for version, extra in (0, "cu13"), (12060, "cu12"), (13000, "cu13"):
            rig.driver.sim_set_version(version)
            sys.modules[module] = None
            with pytest.raises(TrtyoloError, match=rf"(?s)needs {named}.*{extra} extra"):
                CudaExecutor(engine)
            del sys.modules[module]
    lost = mock.patch.object(bindings("nvrtc"), "nvrtcVersion", side_effect=RuntimeError("Failure finding libnvrtc"))
    with lost, pytest.raises(TrtyoloError, match=r"(?s)needs NVRTC.*cu13 extra"):
        CudaExecutor(engine)
    rig.driver.sim_set_version(11080)
    with pytest.raises(TrtyoloError, match=r"(?s)NVRTC is for CUDA 1.*cu12 extra"):
        CudaExecutor(engine)


def test_a_missing_package_is_named_with_the_extra_that_suits_the_driver(worker, model):
    with worker.another() as fresh:
        fresh.call(load_with_parts_missing, model=model)


def test_a_detector_runs_an_engine_file_on_the_gpu(rig, model, tmp_path):
    rig.engine(model.path).save(tmp_path / "demo.engine")
    images = frames(5)
    with rig.counting("cuGraphLaunch") as calls, Detector(tmp_path / "demo.engine") as detect:
        assert_same(detect(images), model.on_cpu(images))
    assert calls == {"cuGraphLaunch": 5}


@pytest.mark.parametrize(
    ("batch", "sizes"),
    [((1, 1, 1), [1]), ((4, 4, 4), [4]), ((1, 8, 16), [1, 2, 4, 8, 16]), ((2, 6, 20), [2, 4, 6, 8, 16, 20])],
)
def test_the_sizes_that_are_captured(batch, sizes):
    assert captured_sizes(Batch(*batch)) == sizes


@with_models("wide")
@pytest.mark.parametrize(("profiles", "lone"), [(None, 1), ([(1, 6, 8)], 0)], ids=["two profiles", "as 0.1.1 built"])
def test_a_lone_frame_runs_in_its_own_profile_and_other_batches_are_padded_up(rig, model, profiles, lone):
    executor, images = Batches(CudaExecutor(rig.engine(model.path, profiles=profiles), slots=1)), frames(8)
    (slot,), ran = executor.executor.slots, []
    for count in range(1, 9):
        assert_same(executor.submit(images[:count], model.settings()).result(), model.on_cpu(images[:count]))
        ran.append((slot._launch.context._profile, slot._launch.context._shapes["images"][0]))
    assert ran == [(lone, 1), (0, 2), (0, 4), (0, 4), (0, 6), (0, 6), (0, 8), (0, 8)]


@with_models("wide")
def test_nothing_compiles_or_changes_shape_during_a_request(rig, model, tmp_path):
    with mock.patch.dict("os.environ", TRTYOLO_CACHE=str(tmp_path)):
        executor = Batches(CudaExecutor(rig.engine(model.path, "rtx")))
    before = tensorrt_double.ICudaEngine._compilations
    with (
        mock.patch.object(tensorrt_double.IExecutionContext, "_change") as change,
        rig.counting("cuGraphLaunch") as calls,
    ):
        for count in range(1, 9):
            executor.submit(frames(count), model.settings()).result()
    assert (tensorrt_double.ICudaEngine._compilations, change.called, calls) == (before, False, {"cuGraphLaunch": 8})


def test_mask_prototypes_come_down_through_pinned_memory_and_are_the_callers_own(rig, tmp_path):
    model = Model(exports.anchor_based(tmp_path / "stock.onnx", masks=8), tmp_path / "m.onnx")
    executor, images, cuda = model.on_gpu(rig, slots=1), frames(2), pycuda()
    with mock.patch.object(cuda, "memcpy_dtoh_async", wraps=cuda.memcpy_dtoh_async) as download:
        found = [executor.run(image, model.settings(max_det=20)) for image in images]
    assert download.call_count == 2
    for (target, *_), _ in download.call_args_list:
        assert isinstance(target.base.base, cuda.PagelockedHostAllocation)
    download.reset_mock()
    assert_same(found, model.on_cpu(images, max_det=20))


def test_a_slot_waits_for_what_a_failed_start_left_behind(rig, model):
    """Its uploads read pinned buffers, which the next start writes and closing frees."""
    executor, (image,) = model.on_gpu(rig, slots=1), frames(1)
    for step in lambda: executor.submit([image], model.settings()), executor.close:
        with rig.failing("cuGraphLaunch", LAUNCH_FAILED), pytest.raises(TrtyoloError):
            executor.run(image, model.settings())
        with rig.counting(WAIT) as calls:
            step()
        assert calls == {WAIT: 1}


def test_outputs_can_be_read_in_place_of_finishing(rig, model):
    images = frames(1)
    with closing(CudaExecutor(rig.engine(model.path), slots=1)) as executor, executor.context:
        executor.slots[0].start(images, [model.settings(conf=0.9)])
        best = executor.slots[0].outputs()[0]["det_scores"][0]
    assert best == pytest.approx(model.on_cpu(images)[0].confidence[0], abs=1e-3)


def test_nvdec_decodes_on_the_detectors_own_gpu_and_no_pixel_crosses_the_bus(rig, model, tmp_path):
    rig.supply_pictures(clip := write_h264(tmp_path / "v.mp4", 6))
    with model.detector(rig, "cuda:1") as detect, mock.patch.object(staging, "_copy_rows", side_effect=AssertionError):
        with rig.counting("cuvidDecodePicture", "cuMemcpy2DAsync_v2") as calls:
            assert all(map(len, detect.stream(clip, decoder="nvdec")))
        # FFmpeg's own copy of two planes, from the decoder's surface to its pool.
        assert calls == {"cuvidDecodePicture": 6, "cuMemcpy2DAsync_v2": 12}
        with pytest.raises(av.FFmpegError):  # What PyAV would ask for, left to itself.
            av.open(str(clip), hwaccel=HWAccel("cuda", "1", allow_software_fallback=False, is_hw_owned=True))
        with rig.failing("cuvidCreateDecoder", OUT_OF_MEMORY), pytest.raises(TrtyoloError, match="NVDEC cannot"):
            next(detect.stream(clip, decoder="nvdec"))
