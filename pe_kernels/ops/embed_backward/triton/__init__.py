"""``embed_backward`` on Triton: sort the tokens by id, and then sum them in chunks."""
