"""Loads the command's libraries without the parts that it does not use, which are a fifth of its start-up.

A library must not do this to the program that hosts it, so only the `treadle` command does.
"""

import os
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any


def load_argparse() -> None:
    # It would search the disk for translations of its own few messages.
    english = SimpleNamespace(gettext=str, ngettext=lambda one, many, count: one if count == 1 else many)
    _load("argparse", {"gettext": english})
    if sys.version_info[:2] == (3, 14):  # it would load colour themes, and with them dataclasses and inspect
        sys.modules["argparse"].HelpFormatter._set_color = _set_no_colour


def load_lean() -> None:
    """The libraries that a thread needs."""
    _load("pathlib", _later("urllib.parse"))
    dates = {"datetime": import_module("_datetime")}  # its classes, without their unused twins in Python
    _load("tomli", dates)
    stand_ins = {
        "platform": SimpleNamespace(system=lambda: os.uname().sysname),  # all that uuid asks of it
        "typing_extensions": None,  # optional, and of no use since Python 3.11
    }
    _load("msgspec", dates | stand_ins | _later("msgspec.inspect", "msgspec._json_schema"))
    # pycurl's asyncio client brings dataclasses and inspect, and few of libcurl's thousands of symbols are ever called.
    unused: Any = SimpleNamespace(AsyncCurlMulti=None)
    sys.modules.setdefault("pycurl.async_multi", unused)
    sys.setdlopenflags(os.RTLD_LAZY)


def _load(library: str, stand_ins: dict[str, Any]) -> None:
    """Only `library` meets the stand-ins. Whatever imports those modules later gets the real ones."""
    absent = {name: stand_in for name, stand_in in stand_ins.items() if name not in sys.modules}
    sys.modules.update(absent)
    try:
        import_module(library)
    finally:
        for name in absent:
            del sys.modules[name]


def _set_no_colour(formatter: Any, _: bool) -> None:
    formatter._theme, formatter._decolor = _NoColours(), str


class _NoColours:
    def __getattr__(self, _: str) -> str:
        return ""


def _later(*modules: str) -> dict[str, Any]:
    return {module: _Later(module) for module in modules}


class _Later:
    """Stands for a module until it is really used. Before that, only functions can be taken from it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(sys.modules.get(self._module), _Later):
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
        return getattr(import_module(self._module), name)
