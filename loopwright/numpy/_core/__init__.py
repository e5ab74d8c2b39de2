"""The array type, its views and storage, and the dispatch of NumPy calls."""
