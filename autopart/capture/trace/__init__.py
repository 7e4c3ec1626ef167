"""One call of the model -> a VariantGraph."""
