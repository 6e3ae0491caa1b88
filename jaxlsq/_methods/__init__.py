"""The ladder, the iterative methods, and the derivative rule."""
