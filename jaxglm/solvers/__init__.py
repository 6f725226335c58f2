"""Solvers: pure functions from a state and one pass's sums to the next state.

They know nothing of where rows live.
"""
