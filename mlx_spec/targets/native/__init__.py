"""Native models: our own implementation of the Llama, Qwen3 and Qwen3.5 decoders, written over `kernels`."""
