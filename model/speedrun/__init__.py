"""The `speedrun` variant: the standard decoder with a few additions. docs/recipe.md describes each one."""
