"""The old place of the git-lfs check, until lmstream/model imports it from lmstream.lfs."""

from lmstream.lfs import check_no_lfs_pointers, is_pointer

__all__ = ["check_no_lfs_pointers", "is_pointer"]
