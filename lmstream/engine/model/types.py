"""The type of a `transformers` model, for annotations."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel as PreTrainedModel
else:  # the real class takes a second to import, which commands that load no weights should not spend
    PreTrainedModel = nn.Module
