"""Pairs weights with the reference's, through what a converter did to them, and judges them."""
