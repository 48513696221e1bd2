"""What a run shows: the terminal's text, and the HTML pages."""
