"""`keysift demo`: needles in a long synthetic context."""
