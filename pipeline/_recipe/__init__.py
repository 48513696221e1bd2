"""From a file, a dict or a DictConfig to a checked recipe."""

from trainprep._recipe.recipe import Recipe, RecipeLike, Step, check_recipe, load_recipe

__all__ = ["Recipe", "RecipeLike", "Step", "check_recipe", "load_recipe"]
