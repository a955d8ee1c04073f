"""The keys of episodes, in which a model calls tools, or talks to an environment, over several turns."""

import json
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import COMMA_LIST, NOTICE, OnResume, Section, split_list

_OF_EPISODES = OnResume(train="notice", infer="fixed")
CALL_FORMATS = ("qwen3_coder", "glm", "gemma4", "hermes", "gpt_oss", "mistral", "mistral_json", "llama3")
EPISODE_COUNTS = ("turns", "tool_calls", "tool_errors")
GET_REWARD = "get_reward"
NOT_TOOLS = ("reset", GET_REWARD, "respond")
"""The public methods of an environment that the model cannot call."""


class EpisodeKeys(Section):
    tools: Annotated[str | None, _OF_EPISODES, COMMA_LIST] = None
    """Functions that the model may call, as FILE.py:name or module:name, with type hints and docstrings."""
    environment: Annotated[str | None, _OF_EPISODES] = None
    """A class, as FILE.py:Class, of which each episode gets an instance. Its public methods are tools."""
    max_turns: Annotated[int, _OF_EPISODES] = Field(default=10, ge=1, le=2**16)
    """The most messages of the assistant's in an episode."""
    tool_seconds: Annotated[float, NOTICE] = Field(default=60, gt=0, le=10**5)
    """The time limit for one call of a tool, or of an environment's method."""
    tool_tokens: Annotated[int, _OF_EPISODES] = Field(default=1024, ge=1, le=2**20)
    """The most tokens in a tool's result, or in what an environment says."""
    response_template: Annotated[str | None, _OF_EPISODES] = None
    """How the model writes calls: a family such as hermes, or a response template as JSON or in a file."""


class EpisodeSpec(NamedTuple):
    """What the process that runs the tools needs to know."""

    tools: tuple[str, ...]
    environment: str | None
    seconds: float
    result_tokens: int

    @classmethod
    def of(cls, keys: EpisodeKeys) -> "EpisodeSpec | None":
        """In FILE.py:one,other, both are of that file."""
        paths, module = [], ""
        for path in split_list(keys.tools):
            module = path.rpartition(":")[0] or module
            paths.append(f"{module}:{path}" if module and path.isidentifier() else path)
        found = cls(tuple(paths), keys.environment, keys.tool_seconds, keys.tool_tokens)
        return found if paths or keys.environment else None


def response_template_text(given: str) -> str:
    """A file's text goes into the job, so that editing it does not change a queued run."""
    if (family := given.strip().lower().replace("-", "_")) in CALL_FORMATS:
        return family
    try:
        found = json.loads(given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(
            f"rl.response_template is none of {', '.join(CALL_FORMATS)}, and is no JSON or file: {error}."
        ) from None
    if not (isinstance(found, dict) and isinstance(found.get("fields"), dict)):
        raise JobError('rl.response_template has no "fields", as one for transformers\' parse_response has.')
    return json.dumps(found)
