"""The peak main memory of one lmstream command."""

import subprocess
import sys

# The system counts a parent's peak towards its child's, so a small process stands between the two.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "lmstream", *sys.argv[1:]], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def peak_bytes(*arguments: str) -> int:
    """Pages of mapped files count too."""
    done = subprocess.run([sys.executable, "-c", _MEASURE, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"lmstream {' '.join(arguments)} failed:\n{done.stderr[-3000:]}")
    return int(done.stdout)
