"""Selection for attention with no indexer: the tokens that get the most from a key head's query heads together."""
