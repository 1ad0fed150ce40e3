"""How each model family spells reasoning and calls. Values only."""
