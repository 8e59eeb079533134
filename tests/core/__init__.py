"""The public operations, on every back end."""
