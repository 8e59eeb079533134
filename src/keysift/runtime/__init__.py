"""How a call reaches a device: check, prepare, bind, launch. operation.py is the way in."""
