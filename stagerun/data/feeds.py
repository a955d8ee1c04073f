"""Opens a job's data, and says what is in it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.corpus import Corpus
from stagerun.data.encode.cache import Progress, tokenized
from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.fit import Fit
from stagerun.data.encode.notes import Notes, unused_key
from stagerun.data.mix import Mix
from stagerun.data.pack.batches import Feed, Rows
from stagerun.data.pack.hooks import Packing
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.files import find_files
from stagerun.data.read.shapes import Texts
from stagerun.data.read.tokens import Tokens
from stagerun.data.row_format import RowFormat
from stagerun.data.stream import Stream
from stagerun.spec.job import Data, Job
from stagerun.spec.model_format import ModelFormat

_FILES_NAMED, _ROWS_SAMPLED = 5, 20


@dataclass(frozen=True)
class Opener:
    job: Job
    format: RowFormat
    encoder: Encoder
    extras: ExtraColumns
    fit: Fit
    packing: Packing
    say: Callable[[str], None]
    progress: Progress
    recorded: ModelFormat | None = None
    """How the model was prompted when it was tuned."""
    are_chats: list[bool] = field(default_factory=list)
    """In training, `feeds` notes here whether each of the first rows of each set is a chat."""

    def feeds(self, training: bool) -> tuple[Feed, Feed | None]:
        """The job's rows, and those that it evaluates on."""
        data = self.job.data
        opened = {name: self._open_set(keys, training) for name, keys in data.sets().items()}
        rows: Rows
        held_out: Rows | None
        if data.mix:
            weights = [keys.get("weight") for keys in data.mix.values()]
            rows = Mix({name: own for name, (own, _) in opened.items()}, weights if all(weights) else None)
            self.say(rows.describe())
            apart = {name: held for name, (_, held) in opened.items() if held}
            if data.eval_path:
                apart[""] = self._open(data, data.eval_path, held_out=True)
                self._report(data.eval_path, apart[""])
            held_out = Mix(apart) if apart else None
        else:
            rows, held_out = opened[""]
        seed = self.job.train.seed if training and data.shuffle else None
        feed = self.format.feed
        evaluated = feed(held_out, self.job, self.packing, None, self.format) if held_out else None
        return feed(rows, self.job, self.packing, seed, self.format, held_out=evaluated), evaluated

    def _open_set(self, data: Data, training: bool) -> tuple[Corpus | Stream, Corpus | Stream | None]:
        rows = self._open(data, data.path, held_out=False, trains=training)
        held_out: Corpus | Stream | None = None
        if training and data.eval_fraction and isinstance(rows, Corpus):
            rows, held_out = rows.divide(data.eval_fraction)
        self._report(data.path, rows)
        if training and data.eval_path:
            held_out = self._open(data, data.eval_path, held_out=True)
        if held_out:
            self._report(data.eval_path or "Held out", held_out)
        return rows, held_out

    def _open(self, data: Data, path: str, held_out: bool, trains: bool = False) -> Corpus | Stream:
        encoder = replace(self.encoder, data=data)
        files = find_files(path, data, held_out)
        if others := files.passed_over:
            more = f" and {len(others) - _FILES_NAMED} more" if len(others) > _FILES_NAMED else ""
            self.say(
                f"{path}: not reading {', '.join(others[:_FILES_NAMED])}{more}. A glob chooses files exactly."
            )
        reader, shape = self.format.open(files.paths, data, self.extras.of_set(data.images))
        if trains:
            first = map(shape.read, itertools.islice(reader.rows(), _ROWS_SAMPLED))
            self.are_chats.extend(isinstance(it, Chat) for it in first if not isinstance(it, Tokens))
        plain_prompts = self.format.needs == "prompt" and shape.kind in ("opening", "text")
        plain_prompts = plain_prompts and not (held_out or shape.is_batch_file)
        plain_prompts = plain_prompts and isinstance(shape.read(reader.first()), Texts)
        if plain_prompts and not data.chat and self.encoder.tokenizer.chat_template:
            self.say("Notice: this model has a chat template. Plain prompts use it only with data.chat=true.")
        if data.streaming and not held_out:
            stream = Stream(reader, shape, encoder, self.fit, data.shuffle_rows)
            self._warn(stream.head_notes, data)
            return stream
        stored = tokenized(reader, shape, encoder, self.progress)
        for what, count in stored.skipped.items():
            self.say(f"{path}: {what}: {count:,}")
        plain_rows, *_ = stored.notes.get(unused_key("system"), (0,))
        is_own = unused_key("system") not in self._about_models_keys(data)
        may_be_plain = held_out or self.job.data.mix or shape.ignores("*")
        if plain_rows == len(stored.index) > 0 and is_own and not may_be_plain:
            raise JobError(f"{path} has no chat, so {unused_key('system')} Or remove it.")
        self._warn(Notes(files.paths, stored.notes), data)
        corpus = Corpus(reader, stored, self.fit, image_rules=shape.extras.images)
        corpus.check_groups(data.micro_tokens)
        return corpus

    def _about_models_keys(self, data: Data) -> list[str]:
        """The remarks on keys that the job took from its model. Rows that do not use those get no warning."""
        keys = ("system", "chat_template_kwargs") if self.recorded else ()
        return [unused_key(key) for key in keys if getattr(data, key) == getattr(self.recorded, key)]

    def _warn(self, notes: Notes, data: Data) -> None:
        for warning in notes.warnings(but=self._about_models_keys(data)):
            self.say(warning)

    def _report(self, name: str, rows: Corpus | Stream) -> None:
        tally = rows.tally
        counts = tally.describe()
        if isinstance(rows, Stream):
            counts = f"first {counts}"
        elif rows.stored.is_batch_file or (
            rows.stored.images and self.extras.images and self.extras.images.fail_alone
        ):
            counts = tally.describe(empty="invalid, each with an error of its own")
        if not tally.tokens and isinstance(rows, Corpus) and rows.stored.is_batch_file:
            raise JobError(
                "No request can be answered. {}, line {}: ".format(*rows.place(0)) + rows.why_left_out(0)
            )
        images = rows.stored.images if isinstance(rows, Corpus) else None
        if images and not tally.tokens and (why := images.of(0).error):
            raise JobError("No row can run. {}, line {}: ".format(*rows.place(0)) + why)
        if not tally.tokens and not self.fit.needs_labels:
            raise JobError(
                f"{name} has nothing to run in its {counts}. Check the columns, or {self.fit.advice}."
            )
        if not tally.labels and self.fit.needs_labels:
            lacks = self.format.usable_row
            raise JobError(f"{name} has no {lacks} in its {counts}. Check the columns, or {self.fit.advice}.")
        pictured = (
            f", {images.total:,} images"
            if images and isinstance(rows, Corpus) and rows.chosen is None
            else ""
        )
        self.say(f"{name}: {counts}, {tally.tokens:,} tokens{pictured}")
        if len(long := rows.lengths_over(self.job.data.micro_tokens)) and self.format.needs != "prompt":
            self.say(
                f"{name}: {len(long):,} over data.micro_tokens, with up to {long.max():,} tokens. "
                "Each has a pack of its own."
            )
        if tally.outcomes["drop"] and (self.format.warns_of_dropped_rows or self.job.data.overlong == "auto"):
            self.say(f"Warning: to keep the rows that were dropped, {self.fit.advice}.")
