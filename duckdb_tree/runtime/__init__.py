"""What every stage runs on: JIT compilation, the kernel cache, threads and memory."""
