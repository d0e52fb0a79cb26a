"""Times `prepare` with and without its search for keys, in turn, and lists what the search finds.

Usage: python -m tools.benchmarks.keys SETTING... [--runs 3]

Each run has an empty cache. On a corpus without keys, all that is listed is a false alarm.
"""

import argparse
import gc
import statistics
import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

import lmstream
from lmstream.cli.commands.prepare import prepare
from lmstream.run.console import NullConsole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for searches in [True, *[False, True] * arguments.runs]:
        without = patch("lmstream.data.key_search.keys_in", return_value=())
        with tempfile.TemporaryDirectory() as cache, nullcontext() if searches else without:
            config = lmstream.load_config(
                None, [*arguments.settings, f"run={cache}/run", f"data.cache={cache}"]
            )
            gc.collect()
            started = time.process_time()
            report = prepare(config, NullConsole(), part="1/1")  # a part reads no sample besides
            seconds[searches].append(time.process_time() - started)
    plain, searched = statistics.median(seconds[False]), statistics.median(seconds[True][1:])
    print(f"{report['bytes']['total'] / 1e6:.0f} MB, {report['texts']:,} texts")
    print(
        f"CPU seconds: {plain:.2f} without the search, {searched:.2f} with it ({searched / plain - 1:+.0%})"
    )
    for key in report["keys"]:
        print(f"{key['place']}: {key['kind']}")


if __name__ == "__main__":
    main()
