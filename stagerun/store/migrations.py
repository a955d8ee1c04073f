"""Brings what an earlier release stored into today's form, as it is read. No other code knows old formats.

A record of version 1 has no digest of its input's bytes. `runtime/identity.py` has what stands in for that.
"""

from typing import Any

from stagerun.storage.places import Place

# What a release did before it had the key, where that is not the key's default.
_BEFORE_THE_KEY = {"data.control_tokens": "parse", "data.ignore": "*", "infer.generation_config_ignore": "*"}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint's state.json."""
    digests = {"tokens" if name == "data" else name: it for name, it in (state.get("digests") or {}).items()}
    return state | {"keys": _BEFORE_THE_KEY | state["keys"], "digests": digests}


def upgraded_record(record: dict[str, Any], folder: Place) -> dict[str, Any]:
    """For run.json, in `folder`."""
    if record["version"] == 1:
        record = _from_version_1(record, folder)
    return record | {"keys": _BEFORE_THE_KEY | record["keys"]}


def _from_version_1(record: dict[str, Any], folder: Place) -> dict[str, Any]:
    keys, digests = record["keys"], dict(record.get("digests", {}))
    data = digests.pop("data", None)
    if data and digests.get("model") == "code.model":
        digests["samples"] = data
    elif data and record["kind"] == "train":
        digests["tokens"] = data
    elif data:
        # The first part named an entry of that release's token cache.
        digests["limit"] = data.rpartition("/")[2]

    resolved: dict[str, Any] = {}
    if keys.get("model.precision") != "auto":
        resolved["precision"] = keys.get("model.precision")
    if record.get("model_rules", 1) == 1:
        resolved["quantized"] = ["linear"]

    upgraded = record | {"version": 2, "digests": digests, "resolved": resolved}
    if first := record.get("best_from"):
        upgraded["scorings"] = [(0, "other rewards"), (first, "")]
    if "infer.parquet" not in keys and (results := folder / "results.jsonl").exists():
        # These releases wrote the results whole, or not at all.
        upgraded["results_bytes"] = results.stat().st_size
    return upgraded
