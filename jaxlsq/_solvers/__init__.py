"""The methods, one to a file, with the rules for rank, batching and derivatives that they share."""
