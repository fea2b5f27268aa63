"""`trtyolo bench`."""

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtyolo.cli.console import progress_bars, say
from trtyolo.cli.flags import Force, with_flags
from trtyolo.core.files import atomic_write, indented_json
from trtyolo.core.outputs import claim_outputs, json_report
from trtyolo.core.reporting import as_text
from trtyolo.engine.files import model_files
from trtyolo.media.sources import expand
from trtyolo.model.options import DetectorOptions, Precision

if TYPE_CHECKING:
    from trtyolo.workflows.bench import Benchmark


@with_flags(DetectorOptions, "fit", "size", "batch", "calibrate", "lighten", "probe")
def bench(
    model: Path,
    source: str | None = None,
    /,
    *,
    json: Path | None = None,
    seconds: float = 2.0,
    fps: float = 30.0,
    precision: Precision | None = None,
    device: str = "auto",
    force: Force = False,
    **options: Any,
) -> None:
    """Measure latency, throughput, cold start and each stage, at 640x480, 1080p and 4K.

    Args:
        model: An engine, or a stock or converted ONNX model.
        source: Images or a video, whose first few frames are resized. By default the demo's scenes.
        json: Also write the figures to this file.
        seconds: How long each measurement lasts.
        fps: The rate of the paced measurement.
        precision: For a stock model: fp16 on a GPU and fp32 on a CPU.
        device: auto, cpu or cuda:N.
    """
    from trtyolo.workflows.bench import bench as measure

    sources = None if source is None else expand(source)
    inputs = chain(model_files(model), (one for one in sources or () if isinstance(one, Path)))
    claim_outputs([(json, json_report("a result of bench", "model", "hardware"))], inputs, force)
    options |= {"precision": precision}
    with progress_bars() as progress:
        result = measure(model, sources, device=device, duration=seconds, fps=fps, progress=progress, **options)
    _show(result)
    if result.fit_advice:
        say(f"\n{result.fit_advice}")
    if json:
        with atomic_write(json) as file:
            file.write(indented_json(result))


def _show(result: "Benchmark") -> None:
    say(f"{result.model} ({result.precision}), run by {result.executor}\non {result.hardware}")
    say(f"Cold start: {result.load_ms:.0f} ms to load, then {result.first_result_ms:.1f} ms to the first result.")
    say(f"\nMilliseconds a call, back to back and paced at {result.paced_fps:g} a second")
    rows = [["frame", "batch", "boxes", "p50", "p99", "runs", "paced p50", "p99", "runs", "frames/s"]]
    for case in result.cases:
        row = [case.frame, str(case.batch), f"{case.boxes:.0f}"]
        for latency in case.back_to_back, case.paced:
            row += [f"{latency.p50_ms:.3f}", f"{latency.p99_ms:.3f}", str(latency.runs)]
        rows.append([*row, f"{case.frames_per_second:.1f}"])
    say(as_text(rows))
    say("\nMilliseconds for each stage on its own, median")
    rows = [["frame", "batch", *result.cases[0].stages_ms]]
    rows += [[case.frame, str(case.batch), *(f"{ms:.3f}" for ms in case.stages_ms.values())] for case in result.cases]
    say(as_text(rows))
