"""CTC beam search, and the language models that guide it."""
