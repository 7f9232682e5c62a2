"""From a call's facts to a plan."""
