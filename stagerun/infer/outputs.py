"""What a job makes of its results once it has them all: rewards, training rows, batch output and Parquet."""

from collections.abc import Iterator

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.infer.batch_output import write_batch_output
from stagerun.infer.kept_rows import write_kept_rows
from stagerun.infer.scoring import Scorer, has_current_rewards
from stagerun.rewards.questions import QuestionReader
from stagerun.runtime.backends.base import AnyFeed
from stagerun.runtime.resume import History
from stagerun.runtime.setup import Setup
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.results.parquet import write_parquet
from stagerun.store.results.summary import read_summary


class Outputs:
    """Only the leading rank calls its methods."""

    def __init__(self, setup: Setup, feed: AnyFeed, history: History, watchdog: Watchdog) -> None:
        self._setup, self._history, self._watchdog = setup, history, watchdog
        self._feed = feed if isinstance(feed, Feed) else None
        self._keys, self._folder, self._spec = setup.job.infer, history.folder, setup.job.rewards("infer")
        self._scorer: Scorer | None = None

    def are_current(self) -> bool:
        """For a run that has finished: whether this job would write the same."""
        folder, keys, earlier = self._folder, self._keys, self._history.earlier
        wanted = [folder.parquet] * keys.parquet + [folder.batch_output] * self._is_batch_file
        if keys.keep != "none":
            was = earlier and (earlier.keys.get("infer.keep"), earlier.keys.get("infer.min_reward"))
            if was != (keys.keep, keys.min_reward):
                return False
            wanted.append(folder.kept(keys.keep))
        return all(it.exists() for it in wanted) and not self._needs_scoring()

    def prepare(self, has_all_results: bool) -> None:
        """It refuses what would otherwise fail only at the end."""
        if self._feed:
            self._feed.format.check_feeds([self._feed])
        if self._spec and self._feed and (self._needs_scoring() or not has_all_results):
            setup, record = self._setup, self._history.record
            tokenizer = setup.backend.source.tokenizer
            self._scorer = Scorer(setup.job, self._spec, record, self._feed, tokenizer, self._watchdog)

    def write(self) -> Iterator[str]:
        """Step by step. After each, it says what it has done."""
        folder, setup, feed = self._folder, self._setup, self._feed
        if self._scorer and feed:
            yield from (f"Scored {rows:,}/{feed.row_count:,} rows" for rows in self._scorer.run())
        if self._keys.keep != "none" and feed:
            count = write_kept_rows(folder, QuestionReader(feed, setup.backend.source.tokenizer), self._keys)
            setup.console.say(f"Kept {count:,} of {feed.row_count:,} rows, in {folder.kept(self._keys.keep)}")
        if self._is_batch_file and feed and isinstance(feed.rows, Corpus):
            model, began = setup.job.model.name, self._history.record.began
            write_batch_output(folder, feed.rows, setup.backend.source.tokenizer, model, began)
            setup.console.say(f"The responses are in {folder.batch_output}")
        if self._keys.parquet:
            yield "Writing Parquet"
            write_parquet(folder.results, folder.parquet)

    def announce_rewards(self) -> None:
        if summary := read_summary(self._folder.summary):
            for title, text in summary.facts().items():
                self._setup.console.say(f"{title}: {text}")

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()

    @property
    def _is_batch_file(self) -> bool:
        return bool(self._feed and self._feed.is_batch_file)

    def _needs_scoring(self) -> bool:
        return bool(self._spec and not has_current_rewards(self._spec, self._history.record, self._folder))
