"""Attention on latents."""
