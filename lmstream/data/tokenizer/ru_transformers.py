"""The text processing that the ru_transformers project applies before encoding and after decoding."""

from tokenizers import Regex, decoders, normalizers

from lmstream.data.tokenizer.patterns import SPACE_MARK, literal, replacing

FILE_NAME = "encoder.model"
LINE_BREAK = "<|n|>"

# \w as the `regex` package defines it. Oniguruma's \w also matches ² and ½.
_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d}"


def normalizer_steps() -> list[normalizers.Normalizer]:
    return [replacing(f"(?<=[^ {_WORD}])(?=[{_WORD}])", " "), normalizers.Replace("\n", f" {LINE_BREAK} ")]


def decoder() -> decoders.Decoder:
    added_after = rf"""[(\[{{«„]|\A["'“]|[^{_WORD}.,!?…]["'“]|[{_WORD}]-"""
    return decoders.Sequence(
        [
            decoders.Replace(SPACE_MARK, " "),
            decoders.Fuse(),
            decoders.Replace(Regex(r"\A "), ""),
            decoders.Replace(Regex(f" ?{literal(LINE_BREAK)} ?"), "\n"),
            decoders.Replace(Regex(f"(?<={added_after}) (?=[{_WORD}])"), ""),
        ]
    )
