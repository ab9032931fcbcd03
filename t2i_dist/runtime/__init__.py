"""The machine: ranks, hardware, signals, files, downloads and progress."""
