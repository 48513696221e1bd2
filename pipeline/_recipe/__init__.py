"""From a file, a dict or a DictConfig to a checked recipe."""

from trainprep._recipe.recipe import Recipe, RecipeLike, check_recipe, load_recipe
from trainprep._recipe.steps import Step

__all__ = ["Recipe", "RecipeLike", "Step", "check_recipe", "load_recipe"]
