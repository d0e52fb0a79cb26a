"""From a batch to an update: a model on its devices, its task and its optimizer."""
