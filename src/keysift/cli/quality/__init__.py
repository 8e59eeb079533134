"""`keysift quality`: what sparse decoding costs a model, beside dense attention."""
