"""The calls that the relay makes to the recorder, and the socket that carries them."""
