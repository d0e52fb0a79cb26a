"""Decides which environment variables a systemd service needs, and which of those may be secrets."""

import re
from collections.abc import Mapping

_EXACT_NAMES = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "XDG_CACHE_HOME", "TMPDIR", "CC", "CXX"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "STORAGE_EMULATOR_HOST"),
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")  # in upper or lower case
_LIBRARIES = (
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "HIP_", "ROCR_", "HSA_"),
    *("NCCL_", "RCCL_", "GLOO_", "FI_", "UCX_"),
    *("PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "TRANSFORMERS_", "TOKENIZERS_"),
    *("OMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "MALLOC_", "RAYON_"),
)
_CLOUDS = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "AWS_", "S3FS_", "GOOGLE_", "GCSFS_", "AZURE_", "FSSPEC_")

# Credentials have too many names to list, so a cloud variable is copied only if its name is known to be safe.
_HARMLESS_NAME = re.compile(
    r"_(ENDPOINT|ENDPOINT_URL\w*|REGION|PROFILE|PROJECT|ACCOUNT_NAME|ROLE_ARN|MODE|VERBOSITY"
    r"|TIMEOUT|BYTES|SIZE|HOME|CACHE|DIR|FILE|PATH|CA_BUNDLE|APPLICATION_CREDENTIALS)$"
)
_SWITCH_OR_SMALL_NUMBER = re.compile(r"true|false|yes|no|on|off|\d{0,3}", re.IGNORECASE)
_SECRET_WORD = "(TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|KEY|AUTH(ORIZATION)?|CREDENTIALS?|SIGNATURE)"
_SECRET_NAME = re.compile(rf"_(API|ACCESS|AUTH|SECRET|PRIVATE)?{_SECRET_WORD}(_|$)")
# A password may contain a slash, but digits followed by a slash are a port number.
_SECRET_IN_URL = re.compile(
    rf"https?://[^/\s]+@|://[^/\s:\[]*:(?!\d+/)\S*@|://\S*[?&]([\w-]*{_SECRET_WORD}|sig)=", re.IGNORECASE
)
# Any URL in a command counts, because a webhook's address is itself a secret.
_SECRET_IN_COMMAND = re.compile(rf"://|\bBearer\s|{_SECRET_WORD}\s*[:=]", re.IGNORECASE)


def split_environment(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Returns the variables to write into a unit, and the names of those left out as possible secrets."""
    needed = {name: value for name, value in sorted(environment.items()) if _is_needed(name)}
    secrets = [name for name, value in needed.items() if _may_be_secret(name, value)]
    return {name: value for name, value in needed.items() if name not in secrets}, secrets


def has_secret_url(text: str) -> bool:
    return bool(_SECRET_IN_URL.search(text))


def may_hold_secret(command: str) -> bool:
    return bool(_SECRET_IN_COMMAND.search(command))


def _is_needed(name: str) -> bool:
    known = name in _EXACT_NAMES or name.upper() in _PROXIES or name.startswith(_LIBRARIES + _CLOUDS)
    return known and bool(re.fullmatch(r"\w+", name, re.ASCII))  # systemd takes no other names


def _may_be_secret(name: str, value: str) -> bool:
    if name.upper() in _PROXIES:
        return "@" in value  # a proxy's address may lack its scheme
    if _HARMLESS_NAME.search(name) or _SWITCH_OR_SMALL_NUMBER.fullmatch(value):
        return has_secret_url(value) or value.lstrip().startswith("{")  # a key file's content, not its path
    return name.startswith(_CLOUDS) or bool(_SECRET_NAME.search(name)) or has_secret_url(value)
