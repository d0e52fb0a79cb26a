"""The encoders of a run that has both documents and conversations."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmstream.base.config.sources import CONVERSATIONS, DOCUMENTS, Source
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Shard, merge
from lmstream.data.texts.conversations import Conversation
from lmstream.data.texts.records import Text
from lmstream.engine.tasks.encoder import Encoder


@dataclass(frozen=True)
class MixedEncoder(Encoder):
    """Holds the encoder of each kind. A source's shards come from one of them: see `encoder_of`."""

    by_kind: dict[str, Encoder]
    usual: str  # the task's kind, which a source has unless it states another

    @property
    def cache_key(self) -> str:
        return " ".join(each.cache_key for each in self.by_kind.values())

    @property
    def shard_settings(self) -> ShardSettings:
        return self.by_kind[self.usual].shard_settings

    def encode(self, texts: Sequence[Text]) -> Shard:
        documents = [each for each in texts if not isinstance(each, Conversation)]
        conversations = [each for each in texts if isinstance(each, Conversation)]
        parts: dict[str, Sequence[Text]] = {DOCUMENTS: documents, CONVERSATIONS: conversations}
        shards = [self.by_kind[kind].encode(own) for kind, own in parts.items() if own]
        return merge(shards) if shards else self.by_kind[self.usual].encode([])


def encoder_of(source: Source, encoder: Encoder) -> Encoder:
    """Returns the encoder of one source, given its task's."""
    return encoder.by_kind[source.kind or encoder.usual] if isinstance(encoder, MixedEncoder) else encoder
