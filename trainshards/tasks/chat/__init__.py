"""Turns conversations into ids and labels, through the model's own chat template.

A record passes through four stages. `reading` finds the conversation in it. `rendering` applies the
template, and finds the answers in the text. `tokenizing` makes ids and labels, and keeps to the
length limit. `laying_out` packs or pads the rows, as a trainer's `layout` asks.
"""
