"""Steps through a tile-exact run, from Python or on a page."""
