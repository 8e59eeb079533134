"""Writing to stores: quantising, appending and pooling."""
