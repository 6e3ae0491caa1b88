"""The public functions: they check arguments and compose the layers below."""
