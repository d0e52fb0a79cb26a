"""How far back each layer of a model attends, by its config."""

from transformers import PreTrainedConfig

# The kinds of layer whose work grows only with the tokens, by their names in `layer_types`.
_RECURRENT = ("linear_attention", "mamba", "conv", "mlp", "moe")


def layer_types(config: PreTrainedConfig, layers: int) -> list[str]:
    """`config` is that of the text model. Without a list of kinds, a window applies to every layer."""
    if len(listed := getattr(config, "layer_types", None) or ()) == layers:
        return list(listed)
    return ["sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"] * layers


def attended_share(config: PreTrainedConfig, layers: int, length: int) -> float:
    """The pairs of tokens that the layers score in a block, as a share of those that full attention would."""

    def share(kind: str) -> float:
        if kind == "sliding_attention":
            reach = min(1.0, (config.sliding_window or length) / length)
            return float(reach * (2 - reach))  # the first tokens have less than a window behind them
        if kind == "chunked_attention":
            return float(min(1.0, config.attention_chunk_size / length))
        return float(kind not in _RECURRENT)

    return sum(map(share, layer_types(config, layers))) / max(1, layers)
