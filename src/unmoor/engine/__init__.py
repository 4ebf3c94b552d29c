"""The engine turns requests into steps of a back end, and steps into text."""
