"""Running a recipe's stages on a model, and keeping the books."""
