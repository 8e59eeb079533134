"""`keysift verify`: every operation on the user's device, against plain PyTorch on the CPU."""
