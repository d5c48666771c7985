"""The launch configs that ship."""
