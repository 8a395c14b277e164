"""Weight formats. Each is one file that reads a checkpoint's matrices as `Codes`, and the models do not know of it."""
