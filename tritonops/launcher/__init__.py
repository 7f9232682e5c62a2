"""From a scalar function and a call's arguments to one launch of the generic kernel."""
