"""Lays an output's description out for people."""
