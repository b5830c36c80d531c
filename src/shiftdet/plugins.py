"""Plug-ins: Python files that add terms, detectors or backbones.

Only the user names one. A recipe or a weights file never does, so opening those runs no code.
"""

import ast
import hashlib
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from shiftdet.errors import ShiftdetError
from shiftdet.paths import local_path

LOADED: dict[str, Plugin] = {}  # by module name, in the order of loading


@dataclass(frozen=True)
class Plugin:
    """It holds the file's text, so a worker that is sent it need not see the file."""

    path: Path
    source: bytes

    @property
    def module_name(self) -> str:
        """Not the file's own name, with which json.py would hide the standard library's."""
        return f"shiftdet_plugin_{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}"

    @property
    def fingerprint(self) -> str:
        """A hash of the code, without its comments and layout."""
        return hashlib.sha256(ast.unparse(ast.parse(self.source)).encode()).hexdigest()[:16]

    def load(self) -> ModuleType:
        name = self.module_name
        if LOADED.get(name) == self:
            return sys.modules[name]
        LOADED.pop(name, None)
        sys.modules[name] = module = ModuleType(name)  # dataclasses and pickle look it up there
        module.__file__ = str(self.path)
        try:
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" on line {f.lineno}" for f in frames if f.filename == module.__file__]
            raise ShiftdetError(
                f"The plug-in {self.path} failed{''.join(lines[-1:])}. "
                f"{type(error).__name__}: {error}"
            ) from error
        LOADED[name] = self
        return module


def load_plugin(file: str | Path) -> ModuleType:
    """Run a Python file now, and on each worker of every later run. Returns it as a module."""
    path = local_path(file, "--plugin")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ShiftdetError(f"Cannot read the plug-in {path}: {error.strerror}.") from None
    return Plugin(path, source).load()
