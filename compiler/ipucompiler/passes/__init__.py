"""Graph rewrites, one a file. `order.py` lists them."""
