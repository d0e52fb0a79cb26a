"""Fills a folder with a checked GGUF file, its Modelfile and the licences."""

import shutil
from pathlib import Path

from lmstream.base.errors import InputError
from lmstream.data.tokenizer.sample import TokenSample
from lmstream.engine.model.side_files import is_licence
from lmstream.engine.tasks.chat.task import ChatPresenter
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.training.export.gguf import llama_cpp
from lmstream.training.export.gguf.check import check_gguf
from lmstream.training.export.gguf.file import check_convertible, copy_converted, needs_converter, write_gguf
from lmstream.training.export.gguf.modelfile import modelfile
from lmstream.training.export.gguf.prompts import PromptFormat
from lmstream.training.export.gguf.vocabulary import GgufVocabulary
from lmstream.training.export.model_folder import ExportReport, write_export


class GgufExport:
    """One model's way to GGUF. Building it raises InputError if there is none, before any work is done."""

    def __init__(self, task: Task, sample: TokenSample | None, dtype: str, run: Path) -> None:
        check_convertible(task.spec)
        self.file_name = f"model-{dtype}.gguf"
        self._task = task
        self._sample = sample
        self._dtype = dtype
        self._by_hand = llama_cpp.commands_by_hand(run, dtype)
        self._prompts = PromptFormat.of(task, sample.texts if sample else ())
        self._vocabulary = GgufVocabulary(task.spec.tokenizer, self._prompts.stop_ids)
        converter = llama_cpp.find_program(llama_cpp.CONVERTER)
        reason = needs_converter(task.spec.config, self._vocabulary)
        if reason and not converter:
            raise InputError(
                f"GGUF for {reason} needs llama.cpp's {llama_cpp.CONVERTER}, which was not found",
                "get it with `git clone https://github.com/ggml-org/llama.cpp`,"
                f" and run again with {llama_cpp.FOLDER_VARIABLE}=llama.cpp",
                "or convert it yourself, without lmstream's checks:",
                *self._by_hand,
            )
        self._converter = converter if reason else None

    def write(self, folder: Path, name: str, console: Console) -> ExportReport:
        """`name` is the model's name in the file. Returns the report on the merged model."""
        merged = folder / "merged"
        path = folder / self.file_name
        merged_report = self._write_merged(merged)
        for licence in (each for each in merged.iterdir() if is_licence(each.name)):
            shutil.copyfile(licence, folder / licence.name)
        if self._converter:
            console.info(f"converting with {self._converter}")
            converted = folder / "converted.gguf"
            remedy = ["a newer llama.cpp may know this model; to see the whole log, run:", *self._by_hand]
            llama_cpp.convert(self._converter, merged, name, self._dtype, converted, remedy)
            shutil.rmtree(merged)  # so that the disk never holds the model three times
            copy_converted(converted, self._vocabulary, self._prompts, path, console.progress)
            converted.unlink()
        else:
            write_gguf(merged, self._vocabulary, self._prompts, name, self._dtype, path, console.progress)
            shutil.rmtree(merged)
        console.progress("checking the GGUF file", None)
        report = check_gguf(path, self._prompts, self._sample)
        text, template_warning = modelfile(self._prompts, self.file_name)
        (folder / "Modelfile").write_text(text, "utf-8")
        console.info(report.checked)
        self._describe(console)
        warnings = (report.warning, report.infill_warning, self._vocabulary.warning, template_warning)
        for warning in filter(None, warnings):
            console.warn(warning)
        return merged_report

    def _write_merged(self, folder: Path) -> ExportReport:
        task = self._task
        model = task.objective.load(merge=False)
        report = write_export(model, task.spec, "fp16", folder, task.objective.stop_ids, sample=self._sample)
        if report.dtype == "float32" and self._dtype == "f16":
            raise InputError("some of the model's weights are too large for f16", "export with --dtype q8_0")
        return report

    def _describe(self, console: Console) -> None:
        """Says where the file differs from the model folder."""
        spec = self._task.spec
        if spec.config.get_text_config() is not spec.config:
            console.info("the GGUF file holds the text model alone, without a vision or audio tower")
        if not self._sample:
            console.info("the run has no sample of its corpus to check the file with; a resume takes one")
        if self._prompts.fim and self._prompts.fim.markers.suffix_first:
            console.info("this model takes the suffix first: for /infill, give llama-server --spm-infill")
        if isinstance(self._task.presenter, ChatPresenter):
            return
        if self._prompts.templates:
            console.info("the file keeps the chat template, as the base model stops at the end of a turn")
        elif spec.tokenizer.pretrained.chat_template:
            console.info("the file has no chat template, as the model continues text and does not end a turn")
        if opening := self._prompts.text_opening:
            console.warn(f"begin a plain prompt with {opening!r}, as training did: llama.cpp cannot add that")
