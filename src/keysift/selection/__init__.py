"""Scoring and ranking composed: flat, hierarchical and block selection."""
