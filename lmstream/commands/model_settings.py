"""The settings under which a finished model is put to use: its run's or its own, and then the user's."""

from lmstream.commands import settle
from lmstream.commands.source import ModelSource, begun_journal
from lmstream.commands.tasks import settings_of_model
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.model.blueprint import Blueprint


def config_for(source: ModelSource, blueprint: Blueprint, settings: dotted.Settings) -> Config:
    if not source.run:
        own = settings_of_model(blueprint, settings.get("task"))
        given = {key: value for key, value in settings.items() if not (key in own and value == "auto")}
        return dotted.build(dotted.PLACEHOLDERS | own | given | {"run": ".", "model.name": source.name})
    journal = begun_journal(source.run)
    # In a settings file, `auto` means for this run what it became.
    automatic = {*journal.automatic, "data.labels", "data.unanswerable"}
    given = {
        key: value for key, value in settings.items() if not (key in automatic and value in ("auto", None))
    }
    return settle.reopen_for_hardware(dotted.changed(journal.config, given), journal, given)
