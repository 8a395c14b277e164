"""The models, written once as ordinary PyTorch. A family is one file here, and one in `runtime/inputs/layouts`."""
