"""Functions that run before and after each compilation."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.hooks import RemovableHandle

from poptorch.errors import ArgumentTypeError

_Hooks = OrderedDict[int, Callable[[], None]]
_pre_compile_hooks: _Hooks = OrderedDict()
_post_compile_hooks: _Hooks = OrderedDict()


def registerPreCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _register(_pre_compile_hooks, hook)


def registerPostCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _register(_post_compile_hooks, hook)


def _register(hooks: _Hooks, hook: Callable[[], None]) -> RemovableHandle:
    if not callable(hook):
        raise ArgumentTypeError(f"A compile hook must be callable, not {hook!r}.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@contextmanager
def compile_hooks() -> Iterator[None]:
    for hook in list(_pre_compile_hooks.values()):
        hook()
    yield
    for hook in list(_post_compile_hooks.values()):
        hook()
