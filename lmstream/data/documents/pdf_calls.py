"""The PDFium functions that are called for each character of a page.

pypdfium2's own check and convert their arguments, which takes most of a call's time. These do not: pass
them the text page's `handle_of`, a character's index, and `ctypes.byref` of each place for a result.
"""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

from pypdfium2 import raw

_POINT = struct.Struct("2d").unpack
_BOX = struct.Struct("4f").unpack


def handle_of(text_page: Any) -> Any:
    return ctypes.byref(text_page.raw.contents)


def _unchecked(function: Any, result: Any = ctypes.c_int) -> Any:
    unchecked: Any = ctypes.PYFUNCTYPE(result)(ctypes.cast(function, ctypes.c_void_p).value or 0)
    unchecked.argtypes = None
    return unchecked


_get_unicode = _unchecked(raw.FPDFText_GetUnicode, ctypes.c_uint)
_get_text_object = _unchecked(raw.FPDFText_GetTextObject, ctypes.c_void_p)
_get_origin = _unchecked(raw.FPDFText_GetCharOrigin)
get_loose_box = _unchecked(raw.FPDFText_GetLooseCharBox)
get_char_index = _unchecked(raw.FPDFText_GetCharIndexFromTextIndex)


def characters(text_page: Any) -> Iterator[tuple[int, int, int | None, Any, Any]]:
    """Yields each character's index, code, text object's address, origin, and left, top, right and bottom."""
    handle = handle_of(text_page)
    origin = (ctypes.c_double * 2)()
    box = raw.FS_RECTF()
    into_x = ctypes.byref(origin)
    into_y = ctypes.byref(origin, ctypes.sizeof(ctypes.c_double))
    into_box = ctypes.byref(box)
    for index in range(text_page.count_chars()):
        _get_origin(handle, index, into_x, into_y)
        get_loose_box(handle, index, into_box)
        yield index, _get_unicode(handle, index), _get_text_object(handle, index), _POINT(origin), _BOX(box)
