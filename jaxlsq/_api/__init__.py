"""The public functions: each reads its arguments once, composes, and finishes once."""
