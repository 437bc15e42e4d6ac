"""What `gradpool demo` trains: a small NumPy network on handwritten digits."""
