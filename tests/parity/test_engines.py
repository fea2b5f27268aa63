import pytest

import trtyolo
from tests.runtime.cuda.conftest import rig, worker  # noqa: F401
from tests.simulated import tensorrt_double
from trtyolo.demo import MODEL


@pytest.fixture(params=[{"batch": "1:3:3"}, {"classic": True}], ids=["batched", "classic"])
def source(request, converted):
    return converted(**request.param)


def test_an_engine_goes_through_the_gpu_runtime(rig, source, dataset, tmp_path):  # noqa: F811
    rig.engine(source).save(tmp_path / "demo.engine")
    result = trtyolo.verify(MODEL, tmp_path / "demo.engine", dataset / "images" / "[0-4].png", labels=dataset)
    (verdict,) = result.verdicts
    assert (verdict.passed, verdict.ran_on, verdict.host_finished) == (
        True,
        f"a simulated engine ({tensorrt_double.__name__})",
        0,
    )
    assert verdict.objects["same"] == verdict.stock_boxes
    assert verdict.accuracy.change == pytest.approx(0, abs=0.01)
