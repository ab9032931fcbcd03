"""Importing one part of a library whose package would import all of them."""

import importlib
import sys
from types import ModuleType


def part(name: str) -> ModuleType:
    """The module `name`. From Python 3.15 on, the rest of its package loads when it is used."""
    package = name.partition(".")[0]
    if sys.version_info >= (3, 15):
        mode, chooser = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
        sys.set_lazy_imports_filter(lambda importer, *_: importer == package)
        sys.set_lazy_imports("all")
        try:
            importlib.import_module(package)
        finally:
            sys.set_lazy_imports(mode)
            sys.set_lazy_imports_filter(chooser)
    return importlib.import_module(name)
