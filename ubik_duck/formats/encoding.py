"""Which encoding a text is in."""

from __future__ import annotations

import codecs
import functools
import math
import re

UTF_8, WINDOWS = "utf_8", "cp1252"  # their lines are found without decoding, so a file in either can be sought
MARK_ERRORS = "ubik_duck.mark"  # what cannot be decoded becomes a surrogate whose bytes neither of those takes
codecs.register_error(MARK_ERRORS, lambda error: ("\udc81", error.end))

_UNMARKED_WIDE = re.compile(rb"([^\0]\0){2}|(\0[^\0]){2}")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")


def encoding_of(head: bytes) -> str:
    """Return the encoding of a text's first line that is not ASCII, so that the answer stays as the text grows.

    ASCII counts as Windows-1252, which holds it.
    """
    if _UNMARKED_WIDE.match(head):
        return _best(head[: min(len(head), 256) // 2 * 2], ("utf_16_le", "utf_16_be"))
    if head.isascii() or not (found := _BEYOND_ASCII.search(head)):
        return WINDOWS
    line = head[head.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0]
    if b"\0" in line:  # in UTF-16, its line break was cut in two
        line = line.rstrip(b"\0")
        line += b"\0" * (-len(line) % 4)
    return _best(line, (UTF_8, WINDOWS, "utf_16", "utf_32"))


@functools.lru_cache(maxsize=16)  # a followed file is looked at whenever it grows
def _best(sample: bytes, candidates: tuple[str, ...]) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=list(candidates), threshold=math.inf, preemptive_behaviour=False)
    found = [encoding for match in matches for encoding in match.could_be_from_charset]  # the likeliest first
    return UTF_8 if UTF_8 in found or not found else found[0]  # a short line may look likelier in another
