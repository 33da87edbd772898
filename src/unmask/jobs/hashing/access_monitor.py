"""Observe which modules and files the user's code accesses while a job runs.

Audit hooks report what Python opens and lists. Native readers such as safetensors, OpenCV and
h5py bypass them, so `sys.monitoring` also reports paths that user code passes to a function.
"""

import importlib.util
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar

from unmask import registry
from unmask.jobs.hashing.dependencies import Kind
from unmask.jobs.hashing.source_files import PACKAGE

MONITORING_TOOL_ID = 4  # not reserved for debuggers, profilers or coverage
# What these read on the user's behalf is their own bookkeeping.
BOOKKEEPING_CODE = re.compile(
    r"/(torch/_(inductor|dynamo)|triton|importlib/metadata)/|/(linecache|tempfile)\.py$"
)
BOOKKEEPING_FUNCTIONS = {"<module>", "_fill_cache", "rmtree"}  # the first two: a library's import
EXISTENCE_CHECKS = {"exists", "is_file", "is_dir", "isfile", "isdir"}
NON_READING_MODULES = {"builtins", "pathlib", "posix", "posixpath", "genericpath", "os", "logging"}
WRITER_NAMES = re.compile(r"save|write|dump", re.IGNORECASE)


@cache
def _get_library_roots() -> tuple[str, ...]:
    roots = [str(PACKAGE), sysconfig.get_path("stdlib")]
    for name in ("torch", "torchvision", "timm", "numpy", "ray"):  # they may be editable
        if spec := importlib.util.find_spec(name):
            roots += spec.submodule_search_locations or ()
    return tuple(f"{path}{os.sep}" for root in roots for path in (root, os.path.realpath(root)))


def is_library_path(path: str) -> bool:
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return is_installed or path.startswith(_get_library_roots())


class AccessMonitor:
    """Calls back for each access that is made from `user_files` or from the modules they import.

    Args:
        user_files: The source files that the job's parameters name, and their static imports.
        on_import: Gets the name, path and source of a user's module, before that source runs.
        on_read: Gets the kind of access and the absolute path.
        on_write: Gets the absolute path, before the file is opened for writing or replaced.
    """

    _active: ClassVar[AccessMonitor | None] = None

    def __init__(
        self,
        user_files: Iterable[Path],
        on_import: Callable[[str, Path, bytes], None],
        on_read: Callable[[Kind, str], None],
        on_write: Callable[[str], None],
    ) -> None:
        self._user_files = set(map(str, user_files))
        self._on_import, self._on_read, self._on_write = on_import, on_read, on_write
        self._user_threads: set[object] = set()
        self._user_modules: list[str] = []
        self._seen_arguments: set[tuple[CodeType, int, str]] = set()
        self._thread_state = threading.local()

    @contextmanager
    def observe(self) -> Iterator[None]:
        """Afterwards the user's modules are unloaded, so that the next job reads them again."""
        _install_audit_hook()
        _get_library_roots()
        monitoring, search_path, get_code = sys.monitoring, sys.path[:], SourceFileLoader.get_code

        def get_monitored_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._compile_user_module(loader, name) or get_code(loader, name)

        monitoring.use_tool_id(MONITORING_TOOL_ID, "unmask")
        monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.CALL, self._handle_call)
        monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.CALL)
        SourceFileLoader.get_code = get_monitored_code  # type: ignore[method-assign, assignment]
        AccessMonitor._active = self
        try:
            yield
        finally:
            AccessMonitor._active = None
            del SourceFileLoader.get_code  # it is inherited
            monitoring.free_tool_id(MONITORING_TOOL_ID)
            self._unload_user_modules()
            sys.path[:] = search_path
            importlib.invalidate_caches()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Ignore this thread's accesses."""
        was_paused, self._thread_state.is_paused = self._is_paused(), True
        try:
            yield
        finally:
            self._thread_state.is_paused = was_paused

    def handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "_thread.start_joinable_thread":
            if self._is_called_by_user():
                self._user_threads.add(getattr(arguments[0], "__self__", None))
            return
        target = arguments[1] if event == "os.rename" else arguments[0] or "."
        if isinstance(target, int) or self._is_paused():
            return
        path = os.path.abspath(os.fsdecode(target))  # noqa: PTH100 (keeps symbolic links)
        if is_library_path(path) or not self._is_called_by_user():
            return
        if event == "os.rename":
            self._on_write(path)
        elif event != "open":
            self._on_read(Kind.LISTING, path)
        else:
            flags = arguments[2]
            if not flags & os.O_WRONLY:
                self._on_read(Kind.FILE, path)
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._on_write(path)

    def _handle_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> Any:
        """DISABLE removes the callback from that call site, so that loops run at full speed."""
        is_user_code = code.co_filename in self._user_files
        if not (is_user_code or "safe_open" in code.co_names):
            return sys.monitoring.DISABLE
        if not issubclass(type(argument), str | os.PathLike):
            return sys.monitoring.DISABLE
        name = str(getattr(function, "__name__", ""))
        owner = getattr(function, "__objclass__", function)  # for methods of str
        module = str(getattr(owner, "__module__", "")).partition(".")[0]
        if name == "safe_open":
            kind = Kind.FILE
        elif is_user_code and name in EXISTENCE_CHECKS:
            kind = Kind.EXISTENCE
        elif is_user_code and module not in NON_READING_MODULES and not WRITER_NAMES.search(name):
            kind = Kind.FILE
        else:
            return sys.monitoring.DISABLE
        text = os.fsdecode(argument)
        if (code, offset, text) not in self._seen_arguments and self._is_called_by_user():
            self._seen_arguments.add((code, offset, text))
            path = os.path.abspath(text)  # noqa: PTH100
            if not is_library_path(path) and (kind == Kind.EXISTENCE or os.path.isfile(path)):  # noqa: PTH113
                self._on_read(kind, path)
        return None

    def _compile_user_module(self, loader: SourceFileLoader, name: str) -> CodeType | None:
        """Compile exactly the reported bytes: a cached .pyc misses quick, same-size edits."""
        if is_library_path(loader.path) or not self._is_called_by_user():
            return None
        with self.pause():
            source = Path(loader.path).read_bytes()
            self._user_files.add(loader.path)
            self._user_modules.append(name)
            self._on_import(name, Path(loader.path), source)
        return compile(source, loader.path, "exec", dont_inherit=True)

    def _unload_user_modules(self) -> None:
        for name in self._user_modules:
            module = sys.modules.pop(name, None)
            package, _, attribute = name.rpartition(".")
            # A namespace package stays loaded, and `from package import` would find the attribute.
            if module and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)

    def _is_paused(self) -> bool:
        return getattr(self._thread_state, "is_paused", False)

    def _is_called_by_user(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_filename in self._user_files or code is registry.load_reference.__code__:
                return True
            if code.co_name in BOOKKEEPING_FUNCTIONS or BOOKKEEPING_CODE.search(code.co_filename):
                return False
            frame = frame.f_back
        return threading.current_thread() in self._user_threads


@cache
def _install_audit_hook() -> None:
    """A hook cannot be removed, so one serves all monitors."""
    events = {"open", "os.listdir", "os.scandir", "os.rename", "_thread.start_joinable_thread"}

    def dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and (monitor := AccessMonitor._active):
            monitor.handle_audit_event(event, arguments)

    sys.addaudithook(dispatch_event)
