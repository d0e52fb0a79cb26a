"""Facts about NVIDIA's cards: their data-sheet speed, and whether a build of torch has code for them."""

import re
from collections.abc import Sequence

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


def datasheet_peak(name: str, precision: str) -> float | None:
    """Returns the card's peak FLOP/s, or None for an unknown card or for fp32."""
    model = re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", name)
    rates = [rate for pattern, rate in _DATASHEET_TFLOPS.items() if re.fullmatch(pattern, model)]
    return rates[0] * 1e12 if rates and precision != "fp32" else None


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
