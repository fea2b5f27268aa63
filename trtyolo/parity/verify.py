"""`trtyolo.verify`: every model sees each image in turn, so only a batch of pictures is ever in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trtyolo.core.files import indented_json, write_together
from trtyolo.core.gpu import choose_device
from trtyolo.core.outputs import claim_outputs, json_report, marked
from trtyolo.core.reporting import Progress, silent
from trtyolo.core.types import PATH_TYPES, Array, PathLike, Size
from trtyolo.engine.files import model_files
from trtyolo.errors import TrtyoloError
from trtyolo.media.datasets import Images, gather_images
from trtyolo.media.images import Picture, load_image
from trtyolo.model.canvas import Canvases
from trtyolo.model.onnx_file import description_of, load_model
from trtyolo.model.options import StockOptions
from trtyolo.parity.accuracy import MeanAp, mean_ap, require_evaluator
from trtyolo.parity.candidates import open_candidate
from trtyolo.parity.channel_order import ChannelOrder
from trtyolo.parity.evaluation import Evaluation
from trtyolo.parity.labels import Truth, read_labels
from trtyolo.parity.report import render_report
from trtyolo.parity.result import Parity
from trtyolo.parity.rules import limits_for
from trtyolo.parity.stock_model import Decoder, StockModel
from trtyolo.parity.top1 import read_class_folders

_RESULT = json_report("a result of verify", "passed", "stock")
_REPORT = marked("a report of verify", rb"<title>(PASS|FAIL): parity with ")


def verify(
    stock: PathLike,
    candidates: PathLike | Iterable[PathLike],
    images: Images,
    *,
    labels: PathLike | None = None,
    json: PathLike | None = None,
    report: PathLike | None = None,
    conf: float | None = None,
    iou: float | None = None,
    device: str = "auto",
    force: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Parity:
    """Compare candidates with the golden decoder on the stock export. The result is false if any fails.

    Args:
        candidates: converted ONNX models, engines, or other tools' ONNX models.
        images: a folder, a glob, a video, a list file or a dataset YAML; or any iterable of paths and arrays.
        labels: a COCO JSON file, a folder of YOLO text files, or a dataset YAML. Adds mAP. For a classifier, the
            folder that holds the images in a folder for each class, which adds top-1 accuracy.
        json, report: where to write the result as JSON, and as a page of HTML.
        conf, iou: by default 0.25 and 0.7, or what a candidate has baked in.
        device: the GPU for engines. ONNX models run on the CPU.
        force: let `json` and `report` replace files of any kind.
        options: fields of `model.options.StockOptions`, for a stock export whose shapes and metadata do not say;
            and of `parity.rules.Limits`, in place of those of each candidate's precision.
    """
    paths = [candidates] if isinstance(candidates, PATH_TYPES) else list(candidates)
    if not paths:
        raise TrtyoloError("There is no candidate to verify. Name a converted model or an engine after the stock one.")
    stock_options = StockOptions.of({one.name: options.pop(one.name, None) for one in fields(StockOptions)})
    limits = options
    limits_for(["fp32"], limits)
    choose_device(device)
    pictures = _pictures(images)
    files = [Path(one) for one in pictures if isinstance(one, PATH_TYPES)] if isinstance(pictures, list) else []
    total = len(pictures) if isinstance(pictures, list) else 0
    if labels is not None and not 0 < len(files) == total:
        raise TrtyoloError("Labels are found by an image's file name, and arrays have none. Give the images as files.")

    reference = _open_stock(stock, stock_options)
    truths, classes = list[Truth](), None
    if labels is not None and reference.is_classifier:
        classes = read_class_folders(labels, files, reference.names)
    elif labels is not None:
        require_evaluator()
        truths = read_labels(labels, files, reference.names, reference.options.keypoint_shape)
    named = [one for one in (images if isinstance(images, list | tuple) else [images]) if isinstance(one, PATH_TYPES)]
    inputs = chain(
        *map(model_files, [stock, *paths]), named, files, {truth.source for truth in truths}, filter(None, [labels])
    )
    claim_outputs([(json, _RESULT), (report, _REPORT)], inputs, force)

    given = {"conf": conf, "iou": iou}
    with ExitStack() as stack:
        evaluations = []
        for path in paths:
            candidate = open_candidate(path, reference, given, device, stack)
            allowed = limits_for([reference.precision, candidate.precision], limits)
            evaluations.append(Evaluation(reference, candidate, allowed, labelled=bool(truths)))
        order = ChannelOrder(reference)
        for done in _compare(reference, evaluations, order, pictures, truths):
            progress("Comparing", done, total)

    result = Parity(str(stock), [])
    stock_aps: dict[object, MeanAp] = {}
    for done, evaluation in enumerate(evaluations):
        progress("Judging", done, len(evaluations))
        if truths and (key := (evaluation.candidate.sizes, evaluation.ranking)) not in stock_aps:
            stock_aps[key] = mean_ap(evaluation.stock_ranked, truths)
        result.verdicts.append(
            evaluation.verdict(truths, stock_aps[key] if truths else None, order.failures(), classes)
        )
    progress("Judging", len(evaluations), len(evaluations))

    written = {}
    if json is not None:
        written[json] = indented_json({"passed": bool(result), **asdict(result)})
    if report is not None:
        page = render_report(result, [evaluation.worst for evaluation in evaluations], reference.name)
        written[report] = page.encode(errors="replace")
    write_together(written)
    return result


def _pictures(images: Images) -> list[Picture] | Iterator[Picture]:
    """An iterator of arrays stays one, since it may make more of them than memory holds."""
    if isinstance(images, Iterator):
        first = list(islice(images, 1))
        images = chain(first, images)
        if first and not isinstance(first[0], PATH_TYPES):
            return images
    return gather_images(images, "val")


def _open_stock(path: PathLike, options: StockOptions) -> StockModel:
    model = load_model(path)
    if description_of(model, path):
        raise TrtyoloError(f"{path} is already converted. Give the stock export first, and the candidates after it.")
    return StockModel(model, str(path), options)


def _compare(
    stock: StockModel,
    evaluations: list[Evaluation],
    order: ChannelOrder,
    pictures: Iterable[Picture],
    truths: list[Truth],
) -> Iterator[int]:
    """Yields the number of images done. Brings `truths` to pixels as their images are read."""
    remaining, done = iter(pictures), 0
    step = max(stock.batch, *(evaluation.candidate.batch for evaluation in evaluations))
    # A copy, since an iterator may fill the same array again.
    while batch := [(one, load_image(one).copy()) for one in islice(remaining, step)]:
        frames = [frame for _, frame in batch]
        sources = [str(one) if isinstance(one, PATH_TYPES) else f"image {i}" for i, (one, _) in enumerate(batch, done)]
        for index, truth in enumerate(truths[done : done + step]):
            truths[done + index] = truth.in_pixels(frames[index].shape[:2], sources[index])
        sizes = {evaluation.candidate.sizes for evaluation in evaluations}
        runs = {size: _stock_runner(stock, *size) for size in sizes}
        expected = {size: run(frames) for size, run in runs.items()}
        order.add(frames, expected[min(sizes)], runs[min(sizes)])
        for evaluation in evaluations:
            candidate = evaluation.candidate
            found = _in_batches(candidate.run, candidate.batch, frames)
            for arguments in zip(sources, frames, expected[candidate.sizes], found, strict=True):
                evaluation.add(*arguments)
        done += len(batch)
        yield done


def _stock_runner(stock: StockModel, size_hw: Size, canvases: Canvases) -> Callable[[list[Array]], list[Decoder]]:
    run = partial(stock.run, size_hw=size_hw, canvases=canvases)
    return partial(_in_batches, run, 1 if len(canvases) > 1 else stock.batch)


def _in_batches(run: Callable[[Sequence[Array]], list[Decoder]], size: int, frames: list[Array]) -> list[Decoder]:
    return [cache(decoder) for start in range(0, len(frames), size) for decoder in run(frames[start : start + size])]
