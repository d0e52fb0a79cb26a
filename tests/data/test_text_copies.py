"""The search for held-out text by hashes finds what a comparison at every offset finds."""

import numpy as np
import pytest

from lmstream.data.copies import TextCopies

WIDTH = 32


@pytest.mark.parametrize(("kinds", "dtype"), [(1, np.uint16), (2, np.uint32), (600, np.uint16)])
def test_every_occurrence_is_found_at_any_offset_and_none_twice(kinds, dtype):
    for seed in range(20):
        chance = np.random.default_rng(seed)
        held = chance.integers(1, kinds + 1, WIDTH).tolist()
        tokens = []
        while len(tokens) < 40 * WIDTH:
            tokens += held[: chance.choice([WIDTH, WIDTH - 1])] + [0] * chance.integers(4)
        del tokens[40 * WIDTH :]
        expected, at = [], 0
        while at < len(tokens):
            if is_copy := tokens[at : at + WIDTH] == held:
                expected.append(range(at // WIDTH, (at + WIDTH - 1) // WIDTH + 1))
            at += WIDTH if is_copy else 1
        find = TextCopies({"tokens": np.array([held], dtype)}, slice(None), [0])
        assert next(find({"tokens": np.array(tokens, dtype).reshape(-1, WIDTH)})).places == expected
