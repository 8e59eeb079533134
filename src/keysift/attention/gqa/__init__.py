"""Sparse GQA attention, and dense GQA decode."""
