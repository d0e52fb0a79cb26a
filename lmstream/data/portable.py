"""Portable shards: large WebDataset tars of tokenized pieces, which a run trains on without the corpus."""

import io
import re
import tarfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from lmstream.base import atomic, phrases
from lmstream.base.errors import InputError
from lmstream.data.files.file_types import PORTABLE_ENDING
from lmstream.data.shard import UNREADABLE, Shard, as_shard, sample_bytes, unpack_bytes
from lmstream.data.texts.records import BadText, PortableSample, Reason
from lmstream.data.tokenizer.fingerprint import Fingerprint

SHARD_BYTES = 256 * 10**6
_NAME = re.compile(r"part-(\d+)-of-(\d+)-\d+" + re.escape(PORTABLE_ENDING) + "$")

_PIPELINE = "normalizer or pre-tokenizer"  # a stored name; shards of earlier releases lack it
_IF_PACKED_WHOLE = ("data.packing", "data.fim")  # settings that other shards do not state

# The settings that a portable shard and a run must agree on.
ShardSettings = dict[str, str | int | Fingerprint]


def write_portable(
    shards: Iterable[Shard],
    shard_settings: ShardSettings,
    folder: Path,
    part: tuple[int, int],
    limit: int = SHARD_BYTES,
) -> list[Path]:
    """Writes one part, given as (number, total). Its files appear together, once all are written."""
    stem = "part-{:04d}-of-{:04d}".format(*part)
    names = [path.name for path in folder.glob(f"*{PORTABLE_ENDING}")]
    if not all(name.startswith("part-") and f"-of-{part[1]:04d}-" in name for name in names):
        cause = f"{folder} holds shards of another split into parts"
        raise InputError(cause, "empty it, or name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    atomic.clear_leftovers(folder, stem)
    paths: list[Path] = []
    with ExitStack() as finishing:

        def begin_file() -> io.BufferedWriter:
            paths.append(folder / f"{stem}-{len(paths):05d}{PORTABLE_ENDING}")
            return finishing.enter_context(finishing.enter_context(atomic.new_file(paths[-1])).open("wb"))

        stream = begin_file()  # a part with no pieces needs a file too, or it would look missing
        for number, shard in enumerate(shards):
            if stream.tell() >= limit:
                _close(stream)
                stream = begin_file()
            stream.write(sample_bytes(f"{stem}-{number:08d}", shard, made_with=_stored(shard_settings)))
        _close(stream)
    for stale in set(folder.glob(f"{stem}-*{PORTABLE_ENDING}")) - set(paths):
        stale.unlink()
    return paths


def prepared_with(sample: PortableSample, setting: str) -> str | int | None:
    """Returns one of the `ShardSettings` of a sample, or None if it is damaged."""
    try:
        value: str | int = unpack_bytes(sample.tar)[1]["made_with"][setting]
    except UNREADABLE:
        return None
    return value


def read_portable(sample: PortableSample, shard_settings: ShardSettings) -> Shard | BadText:
    """Unpacks one sample, or returns a `BadText` if it is damaged. Raises if its settings differ."""
    try:
        arrays, notes = unpack_bytes(sample.tar)
        made_with = notes["made_with"]
    except UNREADABLE:
        return BadText(
            Reason.DAMAGED, len(sample.tar), f"{sample.file}: a sample of this portable shard is damaged"
        )
    wanted = _stored(shard_settings)
    if _PIPELINE not in made_with or made_with.get("tokenizer") != wanted.get("tokenizer"):
        wanted.pop(_PIPELINE, None)
    compared = [*wanted, *(key for key in _IF_PACKED_WHOLE if key not in wanted)]
    if differing := [key for key in compared if made_with.get(key) != wanted.get(key)]:
        remedy = "use the same model and settings"
        if differing == ["data.block_size"]:
            remedy = f"set data.block_size={made_with['data.block_size']}"
        raise InputError(
            f"{phrases.one_line(sample.file)} was prepared with another {' and '.join(differing)}",
            f"{remedy}, or prepare it again",
        )
    shard = as_shard(arrays, notes)
    # Nothing checked the targets of a shard that lacks their counts.
    if made_with["task"] == "chat" and shard.counts.texts and not shard.counts.targets:
        advice = "it was prepared by an early lmstream, whose targets may be wrong; prepare it again"
        shard.counts.reject_bad(BadText(Reason.MAYBE_MISREAD, 0, f"{sample.file}: {advice}"))
    return shard


def missing_parts(names: Sequence[str]) -> list[str]:
    """Returns the parts, such as "2/4", that these file names imply but do not include."""
    shards = (name for name in names if name.endswith(PORTABLE_ENDING))
    found = {(int(match[1]), int(match[2])) for name in shards if (match := _NAME.search(name))}
    expected = [(part, total) for total in {total for _, total in found} for part in range(1, total + 1)]
    return [f"{part}/{total}" for part, total in expected if (part, total) not in found]


def _stored(settings: ShardSettings) -> dict[str, str | int]:
    stored: dict[str, str | int] = {}
    for key, value in settings.items():
        stored |= (
            {key: value.ids, _PIPELINE: value.pipeline} if isinstance(value, Fingerprint) else {key: value}
        )
    return stored


def _close(stream: io.BufferedWriter) -> None:
    stream.write(bytes(2 * tarfile.BLOCKSIZE))  # a tar ends with two blocks of zeros
    stream.close()
