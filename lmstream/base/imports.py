"""Imports of large or optional libraries, and the versions of the code that is installed."""

import gc
import hashlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lmstream.base import phrases
from lmstream.base.errors import InputError

_SCAN = "create_import_structure_from_path"
_ASKS_FOR_BITSANDBYTES = re.compile(r"peft\.(tuners\.\w+\.model|utils\.quantization_utils)")


@contextmanager
def gc_paused() -> Iterator[None]:
    """For importing torch and transformers, where garbage collection would take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def gc_is_frozen() -> bool:
    """Whether the program has called `gc.freeze`. Its count is slow, and not 0 in a new Python 3.12."""
    return not any(each is sys.modules for each in gc.get_objects())


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Keeps the objects that exist now out of garbage collection, as each pass over torch's takes 0.3 s."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def installed_version(package: str) -> str:
    """Empty if it is absent: plain text trains without the libraries that read documents."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def source_digest(*packages: str) -> str:
    """A digest of the code in some of lmstream's own packages."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted((Path(__file__).parents[1] / package).rglob("[!.]*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Raises InputError, with the install command, unless an optional library is there. Imports nothing."""
    if not find_spec(module):
        raise InputError(
            f"{needed_by} needs the package {module}, which is not installed",
            f"install it: pip install 'lmstream[{extra}]'",
        )


def import_transformers() -> None:
    """Imports transformers and `transformers.models`. Each would read all models' sources to list them.

    That takes half a second. The library caches the list by its argument, but names the folder in two ways.
    """
    folder = Path(str(import_module("transformers").__file__)).parent / "models"
    library = vars(import_module("transformers.utils.import_utils"))
    if not (scan := library.get(_SCAN)):
        return
    library[_SCAN] = lambda path: scan(folder if Path(path) == folder / "__init__.py" else path)
    try:
        import_module("transformers.models")
    finally:
        library[_SCAN] = scan


def import_bitsandbytes(setting: str) -> Any:
    """Raises InputError, naming the `setting` that needs it, if it is missing or broken."""
    if imported := sys.modules.get("bitsandbytes"):
        return imported
    try:
        with _without_hub_kernels(), _compiling_on_first_call():
            return import_module("bitsandbytes")
    except Exception as error:  # a build for another torch or CUDA fails in any way
        cause = (
            f"fails to load: {phrases.first_line(error)}" if find_spec("bitsandbytes") else "is not installed"
        )
        raise InputError(
            f"{setting} needs bitsandbytes, which {cause}",
            "install it: pip install --upgrade 'lmstream[quantized]'",
        ) from None


def import_peft() -> Any:
    """Returns peft, which then looks for layers of bitsandbytes only once something else has imported that.

    Until then no model can have such a layer. peft would import it just to ask, which takes two seconds, may
    fetch code from the Hub, and fails if it was built for another torch.
    """
    with gc_paused():
        peft = import_module("peft")
    for name in filter(_ASKS_FOR_BITSANDBYTES.fullmatch, list(sys.modules)):
        asking = vars(sys.modules[name])
        for check in asking.keys() & {"is_bnb_available", "is_bnb_4bit_available"}:
            asking[check] = partial(_if_bitsandbytes_is_imported, getattr(peft.import_utils, check))
    return peft


def _if_bitsandbytes_is_imported(check: Callable[[], bool]) -> bool:
    return "bitsandbytes" in sys.modules and check()


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Importing bitsandbytes would fetch code from the Hub, for a CPU kernel that lmstream does not use."""
    # One would say that the fetch failed. The other logs a traceback for what `check_bitsandbytes` explains.
    for name in ("bitsandbytes.backends.cpu.ops", "bitsandbytes.cextension"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


@contextmanager
def _compiling_on_first_call() -> Iterator[None]:
    """bitsandbytes gives functions to `torch.compile` as it is imported, and that imports the compiler."""
    torch = vars(import_module("torch"))
    compile_now = torch["compile"]

    def compile_later(function: Any = None, **options: Any) -> Any:
        if function is None:
            return partial(compile_later, **options)
        compiled = cache(partial(compile_now, function, **options))
        return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    torch["compile"] = compile_later
    try:
        yield
    finally:
        torch["compile"] = compile_now
