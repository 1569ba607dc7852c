"""Runs models beside each other: random input, error, time and memory."""
