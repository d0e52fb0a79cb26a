"""Rewrites the table in docs/reference/settings.md from lmstream/base/config/schema.py.

Usage: python -m tools.settings_page
"""

import re
from pathlib import Path

from lmstream.base.config.reference import setting_docs

PAGE = Path(__file__).parents[1] / "docs/reference/settings.md"
_HEADER = "| setting | default | on resume | meaning |\n|---|---|---|---|\n"


def with_current_table(page: str) -> str:
    rows = "".join(
        f"| `{doc.key}` | {doc.default and f'`{doc.default}`'} | {doc.on_resume} | {doc.meaning} |\n"
        for doc in setting_docs()
    )
    before, after = re.split(r"\| setting \| default \|.*\n(?:\|.*\n)+", page)
    return before + _HEADER + rows + after


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
