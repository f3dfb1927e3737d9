"""Studies of constraining power: how tight each method is, and how tight any could be."""
