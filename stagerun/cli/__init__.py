"""The `stagerun` command."""
