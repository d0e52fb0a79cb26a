"""Checks `lmstream eval --all` against GPT-2's published perplexity on WikiText-2.

Usage: python -m tools.checks.reference_perplexity WIKITEXT2_TEST.txt

The file is WikiText-2's raw test set, its rows joined by blank lines. Takes 10 to 25 minutes on two cores.
"""

import json
import subprocess
import sys

EXPECTED, TOLERANCE = 29.95, 0.15


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    command = ["eval", "openai-community/gpt2", f"data.eval={sys.argv[1]}", "train.precision=fp32", "--all"]
    done = subprocess.run([sys.executable, "-m", "lmstream", *command, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        return done.returncode
    result = json.loads(done.stdout)
    passed = abs(result["perplexity"] - EXPECTED) <= TOLERANCE
    print(json.dumps(result, indent=2))
    print(f"{'ok' if passed else 'MISSED'}: {result['perplexity']:.3f}, wanted {EXPECTED} ± {TOLERANCE}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
