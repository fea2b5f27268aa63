"""Tiny exports with random weights, in the graph shapes that exporters write."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

SIZE = (96, 128)
STRIDES = (8, 16, 32)
ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]


class Sketch:
    def __init__(self, path=None):
        """A new graph, or a saved one to edit."""
        self.random = np.random.default_rng(1)
        if path:
            self.graph = gs.import_onnx(onnx.load(path))
            self.image = self.graph.inputs[0]
            for tensor in self.graph.tensors().values():
                tensor.name = f"old_{tensor.name}"
            return
        self.image = gs.Variable("input", np.float32, [1, 3, *SIZE])
        self.graph = gs.Graph(inputs=[self.image], opset=17, ir_version=8)

    def __call__(self, op, *inputs, **attrs):
        inputs = [np.array(x, np.int64) if isinstance(x, list) else x for x in inputs]
        inputs = [x if isinstance(x, gs.Tensor) or getattr(x, "dtype", 0) == np.int64 else _float(x) for x in inputs]
        return self.graph.layer(op=op, inputs=inputs, outputs=["t"], attrs=attrs)[0]

    def conv(self, x, channels_in, channels, bias=0.0, gain=1.0, size=1):
        weights = self.random.normal(0, gain / size / np.sqrt(channels_in), (channels, channels_in, size, size))
        return self("Conv", x, weights, np.full(channels, float(bias)), strides=[size, size])

    def features(self):
        centred = self("Sub", self.image, 0.45)
        return [self("Tanh", self.conv(centred, 3, 8, gain=5, size=stride)) for stride in STRIDES]

    def columns(self, x, start, stop, axis=1):
        return self("Slice", x, [start], [stop], [axis])

    def before(self, step, dtype=np.float32, shape=None):
        """Put a step in front of the input."""
        old, self.image = self.image, gs.Variable(f"{self.image.name}_", dtype, shape or self.image.shape)
        self.graph.inputs = [self.image]
        self.graph.layer(op="Identity", inputs=[step(self.image)], outputs=[old])

    def after(self, tensor, step):
        """Put a step between a tensor and its readers."""
        readers, result = list(tensor.outputs), step(tensor)
        for node in readers:
            node.inputs = [result if one is tensor else one for one in node.inputs]

    def save(self, path, outputs):
        for index, output in enumerate(outputs):
            output.name, output.dtype = f"output{index}", np.float32
        self.graph.outputs = outputs
        onnx.save(onnx.shape_inference.infer_shapes(gs.export_onnx(self.graph.cleanup().toposort())), path)
        return path


def _float(values):
    return np.asarray(values, np.float32)


def _cells(stride):
    """[2, h, w]: x, then y."""
    return np.indices((SIZE[0] // stride, SIZE[1] // stride), float)[::-1]


def anchor_free(path, classes=3, reg_max=16, ending="decoded", shift=0.5, bins=None, heads=1, body=Sketch.features):
    g = Sketch()
    features, outputs = body(g), []
    for _ in range(heads):
        boxes = [g.conv(x, 8, 4 * reg_max, bias=2, gain=2 if reg_max > 1 else 0.4) for x in features]
        scores = [g.conv(x, 8, classes, bias=-1 - np.log(classes) / 4) for x in features]
        if ending == "branches":
            return g.save(path, [branch for level in zip(scores, boxes, strict=True) for branch in level])
        # Joined by stride and split again, as YOLOv8 was first exported.
        levels = [g("Concat", *level, axis=1) for level in zip(boxes, scores, strict=True)]
        logits = g("Concat", *(g("Reshape", level, [1, 4 * reg_max + classes, -1]) for level in levels), axis=2)
        if ending == "logits":
            return g.save(path, [logits])
        sides, scores = g.columns(logits, 0, 4 * reg_max), g("Sigmoid", g.columns(logits, 4 * reg_max, 10**6))
        if reg_max > 1:
            spread = g("Softmax", g("Transpose", g("Reshape", sides, [1, 4, reg_max, -1]), perm=[0, 2, 1, 3]), axis=1)
            weights = np.arange(reg_max, dtype=float) if bins is None else bins
            sides = g("Reshape", g("Conv", spread, weights.reshape(1, -1, 1, 1)), [1, 4, -1])
        centres = np.hstack([_cells(stride).reshape(2, -1) for stride in STRIDES]) + shift
        scale = np.hstack([np.full(_cells(stride)[0].size, float(stride)) for stride in STRIDES])
        if ending == "normalized":
            scale = scale / np.array([SIZE[::-1] * 2]).T
        first, second = g("Sub", centres, g.columns(sides, 0, 2)), g("Add", centres, g.columns(sides, 2, 4))
        xywh = g("Mul", g("Concat", g("Div", g("Add", first, second), 2.0), g("Sub", second, first), axis=1), scale)
        if ending == "apart":
            return g.save(path, [scores, xywh])
        output = g("Concat", xywh, scores, axis=1)
        outputs.append(g("Transpose", output, perm=[0, 2, 1]) if ending == "transposed" else output)
    return g.save(path, outputs)


def anchor_based(path, classes=3, ending="decoded", masks=0):
    g = Sketch()
    features, rows, width = g.features(), [], 5 + classes + masks
    for x, stride, anchors in zip(features, STRIDES, ANCHORS, strict=True):
        grid = g.conv(x, 8, 3 * width, bias=-0.8)
        if ending != "grids":
            grid = g("Transpose", g("Reshape", grid, [1, 3, width, *_cells(stride).shape[1:]]), perm=[0, 1, 3, 4, 2])
        if ending == "decoded":
            y = g("Sigmoid", grid)
            xy = g("Add", g("Mul", g.columns(y, 0, 2, 4), 2.0), _cells(stride).transpose(1, 2, 0) - 0.5)
            wh = g("Mul", g("Pow", g("Mul", g.columns(y, 2, 4, 4), 2.0), 2.0), _float(anchors).reshape(3, 1, 1, 2))
            parts = [g("Mul", xy, float(stride)), wh, g.columns(y, 4, 5 + classes, 4)]
            parts += [g.columns(grid, 5 + classes, width, 4)] * bool(masks)
            grid = g("Reshape", g("Concat", *parts, axis=4), [1, -1, width])
        rows.append(grid)
    outputs = [g("Concat", *rows, axis=1)] if ending == "decoded" else rows
    if masks:
        outputs.append(g("LeakyRelu", g.conv(features[0], 8, masks), alpha=0.9))
    return g.save(path, outputs)


def _dfl_distances(g, grid, bins):
    """[1, 4, cells], by a product with the bins, as YOLO-NAS and YOLOv6 write it."""
    shares = g("Softmax", g("Transpose", g("Reshape", grid, [1, 4, bins, -1]), perm=[0, 1, 3, 2]), axis=3)
    return g("MatMul", shares, np.arange(bins, dtype=float))


def seventeen_bins(path, ending="nas", embeddings=False):
    """`nas` gives corners and scores apart; `v6` centres, sizes, a column of ones and scores."""
    g, corners, scores = Sketch(), [], []
    for x, stride in zip(g.features(), STRIDES, strict=True):
        sides, centres = _dfl_distances(g, g.conv(x, 8, 68, gain=2), 17), _cells(stride).reshape(2, -1) + 0.5
        ends = g("Sub", centres, g.columns(sides, 0, 2)), g("Add", centres, g.columns(sides, 2, 4))
        corners.append(g("Mul", g("Concat", *ends, axis=1), stride / 1.0))
        logits = g.conv(x, 8, 5 if embeddings else 3, bias=0 if embeddings else -1.3)
        if embeddings:  # As YOLO-World scores a fixed vocabulary.
            words = g.random.normal(0, 0.5, (1, 3, 5))
            logits = g("Add", g("Einsum", logits, words, equation="bchw,bkc->bkhw"), -1.3)
        scores.append(g("Reshape", g("Sigmoid", logits), [1, 3, -1]))
    xyxy, scores = (g("Transpose", g("Concat", *parts, axis=2), perm=[0, 2, 1]) for parts in (corners, scores))
    if ending == "nas":
        return g.save(path, [xyxy, scores])
    first, second = g.columns(xyxy, 0, 2, 2), g.columns(xyxy, 2, 4, 2)
    parts = [g("Div", g("Add", first, second), 2.0), g("Sub", second, first), np.ones((1, 252, 1)), scores]
    return g.save(path, [g("Concat", *parts, axis=2)])


def yolox(path, ending="raw"):
    """Takes BGR from 0 to 255. `raw` has sigmoids and no grid, `decoded` both, and `logits` neither."""
    g, rows = Sketch(), []
    for stride in STRIDES:
        x = g("Tanh", g.conv(g.image, 3, 8, gain=0.01, size=stride))
        shape, kind = g("Tanh", g.conv(x, 8, 8, gain=2)), g("Tanh", g.conv(x, 8, 8, gain=2))
        box, scores = g.conv(shape, 8, 4, 0.5, 0.5), [g.conv(shape, 8, 1, gain=2), g.conv(kind, 8, 3, gain=2)]
        if ending == "decoded":
            centre = g("Add", g.columns(box, 0, 2), _cells(stride))
            box = g("Mul", g("Concat", centre, g("Exp", g.columns(box, 2, 4)), axis=1), stride / 1.0)
        scores = scores if ending == "logits" else [g("Sigmoid", one) for one in scores]
        rows.append(g("Reshape", g("Concat", box, *scores, axis=1), [1, 8, -1]))
    return g.save(path, [g("Transpose", g("Concat", *rows, axis=2), perm=[0, 2, 1])])


def anchored(path, formula, decoded=True):
    """`darknet`'s exponential sizes, or the five landmarks of `face`, which come before its one class."""
    g, rows, width = Sketch(), [], 16 if formula == "face" else 8
    for x, stride, anchors in zip(g.features(), STRIDES, ANCHORS, strict=True):
        grid = g.conv(g("LeakyRelu", g.conv(x, 8, 8, gain=2)), 8, 3 * width, bias=-0.3, gain=0.7)
        grid = g("Transpose", g("Reshape", grid, [1, 3, width, *_cells(stride).shape[1:]]), perm=[0, 1, 3, 4, 2])
        y, cell, prior = g("Sigmoid", grid), _cells(stride).transpose(1, 2, 0), _float(anchors).reshape(3, 1, 1, 2)
        if formula == "face":
            xy, wh = (
                g("Add", g("Mul", g.columns(y, 0, 2, 4), 2.0), cell - 0.5),
                g("Pow", g("Mul", g.columns(y, 2, 4, 4), 2.0), 2.0),
            )
            points = g("Add", g("Mul", g.columns(grid, 5, 15, 4), np.tile(prior, 5)), np.tile(cell, 5) * float(stride))
            rest = [g.columns(y, 4, 5, 4), points, g.columns(y, 15, 16, 4)]
        else:
            xy, wh, rest = (
                g("Add", g.columns(y, 0, 2, 4), cell * 1.0),
                g("Exp", g.columns(grid, 2, 4, 4)),
                [g.columns(y, 4, 8, 4)],
            )
        table = g("Concat", g("Mul", xy, float(stride)), g("Mul", wh, prior), *rest, axis=4)
        rows.append(g("Reshape", table, [1, -1, width]) if decoded else grid)
    return g.save(path, [g("Concat", *rows, axis=1)] if decoded else rows)


def classifier(path, classes=7, size=(64, 64), batch=1, ending="Softmax", author="Ultralytics"):
    g = Sketch()
    g.image.shape = [batch, 3, *size]
    x = g("Relu", g.conv(g("Relu", g.conv(g("Sub", g.image, 0.45), 3, 16, gain=5, size=4)), 16, 32, gain=2, size=2))
    pooled = g("Flatten", g("GlobalAveragePool", g("Tanh", g.conv(x, 32, 16, gain=0.5))))
    logits = g("Gemm", pooled, g.random.normal(0, 2, (classes, 16)), np.zeros(classes), transB=1)
    model = onnx.load(g.save(path, [g(ending, logits) if ending else logits]))
    names = str({index: f"kind{index}" for index in range(classes)})
    onnx.helper.set_model_props(model, {"author": author, "task": "classify", "names": names})
    onnx.save(model, path)
    return path


def rtdetr(path, classes=3, batch=1, ending="pairs", opset=17):
    """One decoder layer. Its first normalization has an input whose square is past FP16, and some anchors are infinite.

    `pairs` and `scores` are Ultralytics' two endings, and the others belong to no export that is supported.
    """
    g, queries, (rows, columns) = Sketch(), 20, _cells(8).shape[1:]
    g.image.shape, g.graph.opset = [batch, 3, *SIZE], opset

    def linear(x, width_in=8, width=8, gain=1.0):
        return g("MatMul", x, g.random.normal(0, gain / np.sqrt(width_in), (width_in, width)))

    def norm(x):
        if opset >= 17:
            return g("LayerNormalization", x, np.ones(8), np.zeros(8))
        centred = g("Sub", x, g("ReduceMean", x, axes=[-1]))
        return g("Div", centred, g("Sqrt", g("Add", g("ReduceMean", g("Pow", centred, 2.0), axes=[-1]), 1e-5)))

    def top(x):
        return g.graph.layer(op="TopK", inputs=[x, np.array([queries])], outputs=["values", "places"])

    features = g("Tanh", g.conv(g("Sub", g.image, 0.45), 3, 8, gain=5, size=8))
    memory = norm(linear(g("Transpose", g("Reshape", features, [0, 8, -1]), perm=[0, 2, 1]), gain=900))
    _, chosen = top(g("Reshape", linear(memory, width=1), [0, -1]))
    count = g("Gather", g("Shape", g.image), np.array(0))
    firsts = g("Mul", g("Range", np.array(0), count, np.array(1)), np.array(rows * columns))
    offsets = g("Reshape", g("Expand", g("Unsqueeze", firsts, [1]), [1, queries]), [-1])
    picked = g("Gather", g("Reshape", memory, [-1, 8]), g("Add", g("Reshape", chosen, [-1]), offsets))
    x = g("Reshape", picked, [-1, queries, 8])
    anchors = np.vstack([(_cells(8).reshape(2, -1) + 0.5) / [[columns], [rows]], np.full((2, rows * columns), 0.2)]).T
    anchors = np.log(anchors / (1 - anchors))
    anchors[0] = np.inf
    prior = g("Clip", g("Sigmoid", g("Add", linear(x, width=4, gain=0.2), g("Gather", anchors, chosen))), 0.01, 0.99)

    # Two heads, with the batch second, as torch's own attention has it.
    heads = g("Transpose", g("Reshape", g("Transpose", x, perm=[1, 0, 2]), [queries, -1, 4]), perm=[1, 0, 2])
    mixed = g("MatMul", g("Softmax", g("MatMul", heads, g("Transpose", heads, perm=[0, 2, 1])), axis=-1), heads)
    mixed = g("Transpose", g("Reshape", g("Transpose", mixed, perm=[1, 0, 2]), [queries, -1, 8]), perm=[1, 0, 2])
    places = g("Unsqueeze", g("Sub", g("Mul", g.columns(prior, 0, 2, 2), 2.0), 0.93), [2])
    sampled = g("GridSample", features, places, mode="linear" if opset >= 20 else "bilinear")
    x = norm(g("Add", g("Add", x, mixed), linear(g("Transpose", g("Squeeze", sampled, [3]), perm=[0, 2, 1]), gain=2)))

    boxes = g("Sigmoid", g("Add", linear(x, width=4, gain=0.3), g("Log", g("Div", prior, g("Sub", 1.0, prior)))))
    logits = linear(x, width=classes, gain=1.5)
    scores = g("Sigmoid", logits := g("Sub", logits, 1.5))
    if ending == "apart":
        return g.save(path, [logits, boxes])
    if ending == "pixels":
        boxes = g("Mul", boxes, 128.0)
    elif ending == "swapped":
        boxes = g("Gather", boxes, [1, 0, 3, 2], axis=2)
    elif ending == "thresholded":
        scores = g("Where", g("Greater", scores, 1e-9), scores, 0.0)
    if ending == "scores":
        return g.save(path, [g("Concat", boxes, scores, axis=2)])
    best, pair = (g("Unsqueeze", one, [2]) for one in top(g("Flatten", scores)))
    boxes = g("GatherElements", boxes, g("Tile", g("Div", pair, [classes]), [1, 1, 4]), axis=1)
    return g.save(path, [g("Concat", boxes, best, g("Cast", g("Mod", pair, [classes]), to=1), axis=2)])
