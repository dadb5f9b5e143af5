"""The built-in bottlenecks, and the class that any other derives from."""
