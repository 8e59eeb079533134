"""`keysift probe`: one fixed INT8 case, to show that two builds or machines agree."""
