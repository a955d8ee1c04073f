"""Makes sure that the stored weights stay the same, for as long as a run may read them again."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stagerun.common.errors import JobError
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.storage.digests import full_digests


@dataclass
class PinnedWeights:
    """Its methods are collectives."""

    source: ModelSource
    mesh: Mesh
    cache_folder: Path
    are_read_again: bool = True
    """Full training resumes from its checkpoint's weights, so hashing the source's would be wasted."""

    @cached_property
    def digest(self) -> str | None:
        return self._hash()

    def require_unchanged(self, when: str) -> None:
        """Quick, since a large file is hashed again only if it has been touched."""
        if self.digest != self._hash():
            raise JobError(
                f"{self.source.name} has changed {when}. Put the original back, and run the same command."
            )

    def _hash(self) -> str | None:
        # A hub model's digest costs nothing.
        if self.are_read_again or self.source.repo.commit:
            return self.source.weights_digest(self._hash_files)
        return None

    def _hash_files(self, files: list[Path]) -> list[str]:
        """The ranks divide the files among themselves."""
        mesh = self.mesh
        shares = mesh.gather(full_digests(files[mesh.rank :: mesh.size], self.cache_folder))
        return [shares[number % mesh.size][number // mesh.size] for number in range(len(files))]
