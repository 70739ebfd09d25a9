"""The docstrings from which the API reference is built."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import dial_nb

ROOT = Path(__file__).parents[1]
MODULE_NAMES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("dial_nb/**/*.py"))
    if "    >>> " in path.read_text(encoding="utf-8")
]
PUBLIC_NAMES = re.findall(r"\.\. auto\w+:: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))


def test_the_api_reference_lists_every_top_level_name():
    assert {f"dial_nb.{name}" for name in dial_nb.__all__} <= set(PUBLIC_NAMES)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_public_name_documents_its_parameters_and_has_an_example(name):
    value = pkgutil.resolve_name(name)
    docstring = inspect.getdoc(value)
    assert ">>> " in docstring
    if inspect.isfunction(value):
        assert "Returns:" in docstring or inspect.signature(value).return_annotation is None
        for parameter in inspect.signature(value).parameters.keys() - {"self"}:
            assert re.search(rf"^ +\**{parameter}\b.*:", docstring, re.MULTILINE), parameter


@pytest.mark.slow
@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_examples_give_their_documented_output(module_name, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.testmod(importlib.import_module(module_name), optionflags=flags).failed == 0
