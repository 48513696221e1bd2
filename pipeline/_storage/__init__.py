"""What a run saves, and opening it again."""
