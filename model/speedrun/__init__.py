"""The `speedrun` variant: the standard decoder with a few additions. docs/speedrun.md describes each one."""
