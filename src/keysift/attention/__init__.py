"""Sparse and dense attention over a store."""
