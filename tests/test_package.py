"""The package's shape."""

import ast
import graphlib

from launch import ROOT, run

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("nanogrpo/**/*.py")
    if path.stem != "__init__"
}


def imported_by(path):
    """Also inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names


IMPORTS = {name: imported_by(path) & MODULES.keys() for name, path in MODULES.items()}


def part(module):
    return module.split(".")[1]


EDGE = {name for name in MODULES if part(name) in ("data", "environment", "output", "planning", "runtime")}
EDGE |= {"nanogrpo.export", "nanogrpo.coordinator", "nanogrpo.rewards"}  # the last one uses the grader


def test_no_import_goes_round_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_the_core_and_policy_import_nothing_from_the_edge():
    """Every one of them is checked, so none does through another."""
    assert {part(name) for name in MODULES if name.count(".") > 1} - set(map(part, EDGE)) == {"policy"}
    assert {name: IMPORTS[name] & EDGE for name in MODULES.keys() - EDGE if IMPORTS[name] & EDGE} == {}


def test_the_minimal_example_imports_nothing_from_the_edge():
    reached = imported_by(ROOT / "examples/minimal_grpo.py") & MODULES.keys()
    assert "nanogrpo.trainer" in reached and not reached & EDGE


def test_the_scheduler_needs_no_torch():
    assert "False" in run("-c", "import sys, nanogrpo.scheduler; print('torch' in sys.modules)")


def test_the_scripts_run_as_modules_from_a_clone():
    assert "Train a language model" in run("-m", "nanogrpo.train", "--help", env={})
