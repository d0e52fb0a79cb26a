"""Uploads an export to a model repository on the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.retries import http_status
from lmstream.run.checkpoint_store import checksum
from lmstream.training.export import user_files
from lmstream.training.export.user_files import CARD, CHECKSUMS, SECOND_CARD, WEIGHT_FILES

SCHEME = "hf://"
_MODEL_FILES = ["config.json", *WEIGHT_FILES, "adapter_config.json", "adapter_model.*"]


@dataclass(frozen=True)
class HubRepository:
    """The repository of `--to hf://user/name`."""

    name: str
    public: bool

    def create(self) -> None:
        """Call it before the slow part of an export, so that a missing token is reported at once."""
        if self.name.count("/") != 1:
            raise InputError(f"--to cannot be {SCHEME}{self.name}", f"write it as {SCHEME}user/name")
        with self._explaining_errors():
            huggingface_hub.create_repo(self.name, private=not self.public, exist_ok=True)
            is_private = huggingface_hub.model_info(self.name).private
        if not (is_private or self.public):
            raise InputError(
                f"{SCHEME}{self.name} exists and is public, so nothing was uploaded",
                "add --public to upload there, or name another repository",
            )
        if is_private and self.public:
            raise InputError(
                f"{SCHEME}{self.name} exists and is private, so nothing was uploaded",
                "leave out --public, or first make the repository public on its settings page",
            )

    def upload(self, folder: Path, message: str, warn: Callable[[str], None]) -> None:
        # transformers would load what is left of an earlier model folder or adapter, in place of this one.
        stale = _MODEL_FILES if any(folder.glob("*.safetensors")) else []
        with self._explaining_errors():
            if self._has_users_card():
                user_files.yield_to_users_card(folder, f"{SCHEME}{self.name}/{CARD}", warn)
            user_files.write_checksums(folder)
            huggingface_hub.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message=message,
                delete_patterns=[*stale, SECOND_CARD],
            )

    def _has_users_card(self) -> bool:
        names = {each.rfilename for each in huggingface_hub.model_info(self.name).siblings or ()}
        if CARD not in names:
            return False
        with TemporaryDirectory() as folder:
            for name in names & {CARD, CHECKSUMS}:
                huggingface_hub.hf_hub_download(self.name, name, local_dir=folder)
            return checksum(Path(folder, CARD)) != user_files.read_checksums(Path(folder)).get(CARD)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # httpx, hf_xet and the Hub each raise their own types
            cause = f"cannot upload to {SCHEME}{self.name}: {phrases.first_line(error)}"
            if isinstance(error, HFValidationError):
                raise InputError(cause, f"write it as {SCHEME}user/name") from None
            if http_status(error) in (401, 403):
                raise InputError(
                    cause, "log in with `hf auth login`, with a token that may write there"
                ) from None
            raise LmstreamError(cause, "check the network and HF_HUB_OFFLINE, and run again") from error
