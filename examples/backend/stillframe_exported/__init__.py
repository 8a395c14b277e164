"""A backend whose kernels are the files of `torch.export`. A vendor would hand those to its own compiler."""
