"""Graphs on 8-bit data: how a tensor is rounded, where our integer nodes go, and the blurs in such files."""
