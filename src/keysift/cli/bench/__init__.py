"""`keysift bench`: keysift against its peers, checked and then timed in one run."""
