"""Users' arrays, a model's layout, and compression."""
