"""Keys and tokens in a corpus are found and never shown. Each key here is made up when the test runs."""

import random
import string

import pytest

from lmstream.base import phrases
from lmstream.base.key_scan import find_keys, mask_keys


def scrambled(length, seed=0, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(f"{length} {seed}").choices(letters, k=length))


def github(seed=0):
    return "ghp" + "_" + scrambled(36, seed)


HUGGING_FACE = "hf" + "_" + scrambled(34, letters=string.ascii_letters)
PEM_BODY = "\n".join(scrambled(64, line) for line in range(20))
PEM = f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{PEM_BODY}\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    "after", ["", " ", ".", ". And", ", and", ")", ": refused", "&x=1", "。", "**", "\0" * 99]
)
def test_a_key_is_masked_whatever_follows_it(after):
    assert mask_keys(f"Ключ 🔑 \udc80 {HUGGING_FACE}{after}") == f"Ключ 🔑 \udc80 REDACTED{after}"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"a {github()} b", "github-pat"),
        (f"a {PEM} b", "private-key"),
        (f"a {PEM[:300]}", "private-key"),
        (f"AWS_SECRET_ACCESS_KEY={scrambled(40)}", "aws-secret-access-key"),
        (f"postgres://bob:{scrambled(12)}@db.corp.io/x", "generic-credential-uri"),
    ],
    ids=range(5),
)
def test_a_key_is_found_once_with_its_kind(text, kind):
    assert [(key.kind, key.is_certain) for key in find_keys(text)] == [(kind, True)]


def test_hashes_and_placeholders_are_no_keys():
    text = (
        f"commit {scrambled(40, letters='0123456789abcdef')}, token = os.environ['HF_TOKEN'],"
        f" postgres://me:password@db.corp.io/x, ghp_{'x' * 36}"
    )
    assert not any(key.is_certain for key in find_keys(text))


def test_an_excerpt_never_ends_in_half_a_key():
    for length in range(1, 60):
        assert "ghp" not in phrases.excerpt(f"log in with {github()} now", length)
        assert "ghp" not in phrases.beginning(f"log in with {github()} now", length)
