"""The process that extracts documents, so that a library that hangs or crashes costs only one of them.

It takes a socket's descriptor and its limits as arguments, and ends with its parent.
"""

import json
import re
import resource
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from lmstream.base import phrases
from lmstream.base.child_process import die_with_parent, ignore_run_signals
from lmstream.data.documents.kinds import (
    BROKEN,
    EXTRACTORS,
    MAX_BYTES,
    TOO_LARGE,
    Extraction,
    UnreadableDocumentError,
)

_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe]")


def _outcome(kind: str, content: bytes, seconds: float) -> dict[str, Any]:
    try:
        extract: Callable[[bytes], Extraction] = resolve_name(EXTRACTORS[kind])
        signal.setitimer(
            signal.ITIMER_PROF, seconds
        )  # it kills the process, even within a library's own code
        found = extract(content)
        texts = [_NOT_TEXT.sub("", text) for text in found.texts]
        if sum(map(len, texts)) > MAX_BYTES:
            raise MemoryError
        controls = sum(map(len, found.texts)) - sum(map(len, texts))
        return {"texts": texts, "left_out": found.left_out + controls}
    except ImportError as error:
        return {"missing": phrases.first_line(error)}
    except UnreadableDocumentError as error:
        return {"unreadable": error.args}
    except MemoryError:
        return {"unreadable": [TOO_LARGE, "it expands to more than extraction may hold; split it"]}
    except Exception as error:  # each library has its own types
        cause = f"not a whole {kind.upper()} file ({phrases.first_line(error)[:120]})"
        return {"unreadable": [BROKEN, f"{cause}; fetch or save it again"]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(descriptor: int, memory: int, seconds: float) -> None:
    ignore_run_signals()
    die_with_parent()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        connection.send_bytes(b"ready")
        while True:
            outcome = _outcome(connection.recv_bytes().decode(), connection.recv_bytes(), seconds)
            connection.send_bytes(json.dumps(outcome, ensure_ascii=False).encode(errors="replace"))


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
