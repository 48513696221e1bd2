"""Users' own files as datasets, and the model's tokenizer or image transform for them."""
