"""How a model is spread over ranks: the mesh, sharding, gradient sums, offloading and the pipeline."""
