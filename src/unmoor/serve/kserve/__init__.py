"""KServe v2 and Triton's extensions to it, over HTTP and gRPC."""
