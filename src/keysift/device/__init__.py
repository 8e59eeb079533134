"""What kernels share: the choice of back end, page lookup, number formats and launching."""
