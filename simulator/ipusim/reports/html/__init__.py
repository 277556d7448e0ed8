"""Interactive pages. Each is one file that holds its data, scripts and styles, and so works offline."""
