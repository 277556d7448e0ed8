"""Model in, Program out. Start reading at `pipeline.py`."""
