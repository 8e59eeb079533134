"""`keysift capture` and `keysift eval`: selection judged on a real model's activations."""
