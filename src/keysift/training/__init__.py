"""Gradients of attention and of index scores, and the indexer's loss."""
