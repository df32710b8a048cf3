"""Whole models in transformers: loading, the modules that go into them, and saving."""
