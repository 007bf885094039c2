"""Prompt in, text out: the `Engine` contract and the engines that keep it."""
