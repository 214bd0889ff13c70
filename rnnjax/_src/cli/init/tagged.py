"""Guesses the columns and the model for tagged text."""

from rnnjax._src.base.errors import ConfigError, DataError
from rnnjax._src.base.log import held_notes
from rnnjax._src.cli.init.draft import Draft, name_or_number
from rnnjax._src.data.readers.conll import looks_tagged, read_tagged
from rnnjax._src.data.readers.files import files_of
from rnnjax._src.tasks.spans import are_span_tags


def is_tagged_text(draft: Draft, file: str) -> bool:
    """Says whether a file without a telling name has a token on each line, and the user asks for nothing else."""
    if draft.value("data.type") is not None or draft.value("task.type") not in (None, "classification"):
        return False
    try:
        with held_notes():
            return looks_tagged(files_of(file)[0])
    except DataError:  # it is no text
        return False


def guess_tagged(draft: Draft, file: str, targets: list[str]) -> None:
    """Fills in the data, the task and the model."""
    if len(targets) > 1:
        raise ConfigError("--target: tagged text has one column of tags. Name one.")
    with held_notes():  # preparing the data says them
        text = read_tagged(file, draft.value("data.encoding"))
    draft.guess("data.type", "conll", "each line is a token with its tag, and empty lines part the sentences")
    if targets:
        draft.guess("data.target", name_or_number(targets[0]))
    draft.guess("task.type", "classification")
    draft.guess("task.per_step", True)
    if not text.is_conllu:
        draft.guess("data.target", text.width - 1, "the last column")
        target = draft.value("data.target")
        if isinstance(target, int) and 0 < target < text.width:
            draft.guess("data.inputs", list(range(target)), "the columns before the target, which new text needs too")
            if are_span_tags(sorted({token[target] for sentence in text.sentences for token in sentence})):
                draft.guess("task.crf", True, "the tags mark spans, so each depends on the one before")

    layers = [
        {"type": "embedding", "size": 64, "characters": 16, "word_dropout": 0.1},
        {"type": "dropout", "rate": 0.2},
        {"type": "lstm", "size": 96, "bidirectional": True, "name": "encoder"},
        {"type": "dropout", "rate": 0.2},
    ]
    draft.guess("model", layers, "a tagger that also reads each word's characters")
    draft.guess("optimizer", {"type": "adamw", "lr": 0.01, "schedule": "cosine", "clip_norm": 1.0})
