"""Tests of gradients and of the indexer's loss."""
