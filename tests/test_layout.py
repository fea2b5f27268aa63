import ast
from graphlib import TopologicalSorter

from tests.conftest import ROOT

LAYERS = [
    *("urls", "errors", "core", "detections", "classification", "model", "media", "golden", "surgery", "families"),
    *("precision", "engine", "runtime", "conversion", "opening", "predictor", "detector", "classifier", "parity"),
    *("demo", "workflows", "writers", "deploy", "install", "cli"),
]


def imports():
    """For each module, those of the package that it imports, lazily or not."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "trtyolo").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {name.name for name in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom) and node.module in files:
                named = [f"{node.module}.{name.name}" for name in node.names]
                graph[module] |= {name if name in files else node.module for name in named}
    return graph


def layer(module):
    """The package's own front page offers everything but the commands, so only they may import it."""
    _, part, *_ = *module.split("."), ""
    return {"": len(LAYERS) - 1.5, "__main__": len(LAYERS)}.get(part) or LAYERS.index(part)


def test_each_part_imports_only_from_those_before_it():
    assert [(one, other) for one, others in imports().items() for other in others if layer(other) > layer(one)] == []


def test_no_modules_import_each_other():
    assert len(list(TopologicalSorter(imports()).static_order())) > 100  # It raises on a cycle.


def test_the_golden_decoder_and_surgery_owe_each_other_nothing():
    parts = {
        (one.split(".")[1], other.split(".")[1])
        for one, others in imports().items()
        for other in others
        if "." in one and "." in other
    }
    assert not parts & {("surgery", "golden"), ("families", "golden"), ("golden", "media")}
