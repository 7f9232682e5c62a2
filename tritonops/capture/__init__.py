"""The recorder's Python half: what C++ asks when it first meets a call or a graph."""
