"""Where tensors lie on the tiles, and what must move for a step to run. Pure geometry: no op is known here."""
