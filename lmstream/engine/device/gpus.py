"""Facts about NVIDIA's cards: their memory and speed, and whether a build of torch has code for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lmstream.base import phrases
from lmstream.base.config.values import size_bytes
from lmstream.base.errors import InputError

# Dense TFLOP/s in bf16 or fp16 with fp32 accumulation, by full name. MIG slices and laptop GPUs do not match.
_DATASHEET_TFLOPS = {
    r"B200": 2250,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"H100( 80GB HBM3)?|H200|GH200 \d+GB": 989,
    r"A100[- ](SXM4-|PCIE-)?\d+GB( PCIe)?": 312,
    r"L40S": 362,
    r"L40": 181,
    r"A40": 150,
    r"A10": 125,
    r"L4": 121,
    r"V100-SXM2-\d+GB": 125,
    r"V100-PCIE-\d+GB": 112,
    r"T4": 65,
    r"RTX 5090": 209.5,
    r"RTX 4090": 165.2,
    r"RTX 3090": 71,
}
_SMALLEST_CARD = 1000  # bytes; a size below this was meant to have a unit


@dataclass(frozen=True)
class Card:
    """A GPU to plan for, which need not be in this machine."""

    name: str
    memory: int
    tflops: float | None  # in half precision
    has_bf16: bool = True
    speed_of: str | None = None  # the card whose speed is assumed, if only a size is known


def _card(name: str, gib: float, speed: str | float, has_bf16: bool = True) -> Card:
    """`gib` is what a program can use, a little less than is on the box. `speed` may be a full name."""
    tflops = _datasheet_tflops(speed) if isinstance(speed, str) else speed
    return Card(name, int(gib * 2**30), tflops, has_bf16)


def _datasheet_tflops(name: str) -> float | None:
    model = re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", name)
    return next((rate for pattern, rate in _DATASHEET_TFLOPS.items() if re.fullmatch(pattern, model)), None)


CARDS = [
    _card("GTX 1080 Ti", 10.9, 11.3, has_bf16=False),
    _card("RTX 2080 Ti", 10.7, 53.8, has_bf16=False),
    _card("RTX 3060", 11.7, 25.5),
    _card("RTX 3080", 9.7, 59.5),
    _card("RTX 3090", 23.6, "RTX 3090"),
    _card("RTX 4060", 7.7, 30.2),
    _card("RTX 4070", 11.7, 58.3),
    _card("RTX 4080", 15.6, 97.5),
    _card("RTX 4090", 23.6, "RTX 4090"),
    _card("RTX 5080", 15.5, 112.6),
    _card("RTX 5090", 31.4, "RTX 5090"),
    _card("RTX A6000", 47.4, 154.8),
    _card("T4", 14.6, "T4", has_bf16=False),
    _card("V100-16GB", 15.8, "V100-SXM2-16GB", has_bf16=False),
    _card("V100-32GB", 31.7, "V100-SXM2-32GB", has_bf16=False),
    _card("L4", 22.0, "L4"),
    _card("A10", 22.0, "A10"),
    _card("A40", 44.4, "A40"),
    _card("L40", 44.4, "L40"),
    _card("L40S", 44.4, "L40S"),
    _card("A100-40GB", 39.4, "A100-SXM4-40GB"),
    _card("A100-80GB", 79.2, "A100-SXM4-80GB"),
    _card("H100", 79.1, "H100"),
    _card("H200", 139.7, "H200"),
    _card("B200", 178.3, "B200"),
]
# A name that leaves the size out means the smaller card.
_ALIASES = {"a100": "A100-40GB", "v100": "V100-16GB", "h10080gb": "H100"}
_TYPICAL = ("RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090", "A100-40GB", "L40S", "A100-80GB", "H200")


def find_card(text: str) -> Card:
    """Reads `--gpu`: a size such as 24GB, or a card's name in any letter case and spacing."""
    if (memory := size_bytes("".join(text.split()))) >= _SMALLEST_CARD and text.strip()[-1].isalpha():
        typical = (card for card in CARDS if card.name in _TYPICAL)
        nearest = min(typical, key=lambda card: abs(card.memory - memory))
        return Card(f"GPU of {phrases.size(memory)}", memory, nearest.tflops, speed_of=nearest.name)
    wanted = _spelling(_ALIASES.get(_spelling(text), text))
    if found := next((card for card in CARDS if _spelling(card.name) == wanted), None):
        return found
    raise InputError(
        f"--gpu {phrases.one_line(text)} is neither a size nor a card that lmstream knows",
        f"give a size with its unit, such as 24GB, or one of {', '.join(card.name for card in CARDS)}",
    )


def _spelling(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[rg]tx|sxm\d?|hbm3|[\s_-]", "", name.lower())


def datasheet_peak(name: str, precision: str) -> float | None:
    """Returns the card's peak FLOP/s, or None for an unknown card or for fp32."""
    rate = _datasheet_tflops(name)
    return rate * 1e12 if rate and precision != "fp32" else None


def torch_build_needed(capability: tuple[int, int], architectures: Sequence[str]) -> str | None:
    """Says which torch to install, if a build for `architectures` (such as sm_80) cannot run on this card."""
    found = (re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", each) for each in architectures)
    built = [(each[1], (int(each[2]), int(each[3]))) for each in found if each]
    # Machine code runs on later cards of its generation; PTX is compiled by the driver for any later card.
    if not built or any(
        version <= capability and (kind == "compute" or version[0] == capability[0])
        for kind, version in built
    ):
        return None
    if capability < min(version for _, version in built):
        return "install torch's build for CUDA 12.6 (cu126), which has code for Maxwell, Pascal and Volta"
    return "install the newest torch, in its build for the newest CUDA"
